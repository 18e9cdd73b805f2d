"""The body that every contender runs. This imports nothing else, so none is charged for the harness."""


def add_one(npu: object = None) -> None:
    import torch
    import torch_npu  # noqa: F401

    assert (torch.ones(4).to("npu") + 1).cpu().tolist() == [2.0] * 4
