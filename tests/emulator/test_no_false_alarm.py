"""Correct programs that use streams, pinned memory and collectives through PyTorch's own libraries."""

import pytest

pytestmark = pytest.mark.long

PROGRAM = """
import tempfile
import torch, torch_npu, torch.distributed as dist, torch.multiprocessing as mp
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, TensorDataset

def network():
    return torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))).npu()

def sharded(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)

def train(model, workers):
    optimiser, rows = torch.optim.AdamW(model.parameters()), TensorDataset(torch.randn(40, 16))
    for (batch,) in DataLoader(rows, batch_size=4, pin_memory=True, num_workers=workers):
        assert batch.is_pinned()
        (loss := model(batch.to("npu", non_blocking=True)).square().mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert loss.isfinite()

def rank(number):
    torch.npu.set_device(number)
    dist.init_process_group("hccl", f"file://{tempfile.gettempdir()}/store", rank=number, world_size=2)
    train(torch.nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.001), workers=1)
    train(FullyShardedDataParallel(network(), auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear])), workers=0)
    train(sharded(network()), workers=0)
    dist.destroy_process_group()

def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, vocab_size=99)
    model, prompt = LlamaForCausalLM(LlamaConfig(**sizes)).npu(), torch.tensor([[5, 6, 7]]).npu()
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        assert model.generate(prompt, min_new_tokens=6, max_new_tokens=6, **options).shape == (1, 9)

mp.start_processes(rank, nprocs=2, start_method="fork")
generate()
"""


def test_ddp_fsdp_pinned_loaders_and_generate_have_no_finding(project, emulate):
    finished = emulate(project, PROGRAM, "--check", env={"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"})
    assert finished.status == 0, finished
    assert "npu-cts emulate:" not in finished.output
