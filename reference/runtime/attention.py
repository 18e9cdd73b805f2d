"""npu_fused_infer_attention_score_v2, the operator whose lengths a graph can update."""

from collections.abc import Mapping
from typing import Any

import torch

from ..device.attention import attention
from ..device.tasks import Kernel
from .core import Core
from .graphs.updatable import UpdatableCall
from .tensors import DeviceTensor

NAME = "npu_fused_infer_attention_score_v2"
_DEFAULTS = {
    "actual_seq_qlen": None,
    "actual_seq_kvlen": None,
    "num_query_heads": 1,
    "num_key_value_heads": 0,
    "softmax_scale": 1.0,
    "input_layout": "BSH",
}


def attention_v2(
    core: Core, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The second output is the log-sum-exp, which is empty as it is not asked for."""
    if unknown := keywords.keys() - _DEFAULTS.keys():
        raise NotImplementedError(f"the reference runtime does not implement {NAME} with {sorted(unknown)}")
    outputs = query.new_empty(query.shape), query.new_empty(0, dtype=torch.float32)

    def build(current: Mapping[str, Any]) -> Kernel:
        options = {**_DEFAULTS, **current}
        return attention(
            *views,
            query_lengths=options["actual_seq_qlen"],
            kv_lengths=options["actual_seq_kvlen"],
            heads=options["num_query_heads"],
            kv_heads=options["num_key_value_heads"],
            scale=options["softmax_scale"],
            layout=options["input_layout"],
        )

    # Views, so that a graph's record of this call keeps no tensor alive. There are none while tracing.
    views = [each.kernel_view() for each in (query, key, value, outputs[0]) if isinstance(each, DeviceTensor)]
    # Like torch's dispatcher, forget a keyword that was given its default.
    given = {name: setting for name, setting in keywords.items() if setting != _DEFAULTS[name]}
    call = UpdatableCall(NAME, ("actual_seq_qlen", "actual_seq_kvlen"), given, build)
    if core.thread.interceptor is not None:
        core.thread.interceptor(call)
    elif isinstance(query, DeviceTensor) and len(views) == 4:
        core.streams.launch(build(given), query.backing.device)
    else:
        raise RuntimeError(f"{NAME} takes device tensors")
    return outputs
