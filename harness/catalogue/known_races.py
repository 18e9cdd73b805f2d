"""A race inside torch_npu that most captures would meet. It has a case of its own, and fails no other of ours."""

import re

_ON_GENERATOR_STATE = re.compile(
    r"aclnnInplaceFillScalar on .* writes 8 bytes at \w+, "
    r"and (aclnnInplaceFillScalar on .* writes|aclnn\w+Tensor on .*\(captured at .* reads) them,"
)


def is_on_generator_state(race: str) -> bool:
    """See capture-races-on-seed in docs/known-defects.md. No body of ours fills a tensor of one word on two streams."""
    return _ON_GENERATOR_STATE.match(race) is not None
