"""What torch_npu does on the 910B only from CANN 9.1 on."""

import runpy
from pathlib import Path

import torch

_serving = runpy.run_path(Path(__file__).with_name("serving.py"))


def an_update_gives_captured_training_attention_other_lengths():
    query, key, value = inputs = torch.randn(3, 6, 2, 16)
    on_card, ends = inputs.npu(), torch.tensor([6])
    with torch.npu.graph(graph := torch.npu.NPUGraph(), auto_dispatch_capture=True):
        result = torch.ops.npu.npu_fusion_attention_v3(*on_card, 2, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)
    graph.update([dict.fromkeys(["actual_seq_qlen", "actual_seq_kvlen"], torch.tensor([2, 6]))])
    graph.replay()
    _serving["same"](result[0][2:], _serving["attended"](query[2:], key[2:], value[2:], 1)[0])


CASES = {"update": an_update_gives_captured_training_attention_other_lengths}
