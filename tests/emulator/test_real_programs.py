"""Ordinary torch code under `npu-cts emulate --check`: training and collectives, with no false race."""

import pytest


@pytest.mark.long
def test_training_printing_and_copies(project, emulate):
    finished = emulate(
        project,
        """
        import copy, torch
        from torch import nn

        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 9))
        tokens = torch.randint(9, (32,))

        def losses(device, optimiser):
            its = copy.deepcopy(model).to(device)
            steps, seen = optimiser(its.parameters()), []
            for _ in range(15):
                steps.zero_grad()
                loss = nn.functional.cross_entropy(its(tokens.to(device)), (tokens.to(device) + 1) % 9)
                loss.backward()
                nn.utils.clip_grad_norm_(its.parameters(), 1.0)
                steps.step()
                seen.append(loss.item())
            return seen

        for optimiser in (lambda p: torch.optim.SGD(p, 0.3, momentum=0.9), lambda p: torch.optim.AdamW(p, 0.03)):
            on_device = losses("npu", optimiser)
            torch.testing.assert_close(on_device, losses("cpu", optimiser), atol=1e-3, rtol=0)
            assert on_device[-1] < on_device[0] / 5

        for tensor in (torch.tensor([1.5, float("nan")]), torch.arange(5000), torch.rand(90, 90), torch.tensor(True)):
            shown = "".join(str(tensor.npu()).split())
            assert shown == "".join(str(tensor).split())[:-1] + ",device='npu:0')", shown

        a = torch.randn(4, 6)
        back = torch.zeros_like(a)
        on_device = a.clone().to("npu", non_blocking=True)
        back.copy_(on_device, non_blocking=True)
        torch.npu.synchronize()
        assert back.equal(a) and on_device.to("npu:1").cpu().equal(a)
        assert a.pin_memory().is_pinned() and not a.is_pinned()
        assert torch.empty(100, device="npu:2").cpu().isnan().all()

        large = torch.arange(3_000_001)
        assert large.npu().cpu().equal(large)

        count = torch.zeros(1).npu()
        for _ in range(5000):  # More than a stream holds.
            count += 1
        assert count.item() == 5000
        """,
        "--check",
    )
    assert finished.status == 0, finished


@pytest.mark.long
def test_the_usual_collectives_on_three_ranks(project, emulate):
    finished = emulate(
        project,
        """
        import multiprocessing, os
        import torch, torch.distributed as dist

        def rank(me):
            torch.npu.set_device(me)
            dist.init_process_group("hccl", f"file://{os.getcwd()}/store", rank=me, world_size=3)
            def mine(n=3): return (torch.arange(n) + 10.0 * me).npu()
            def empty(n): return torch.zeros(n).npu()

            dist.all_reduce(got := mine(), dist.ReduceOp.MAX)
            assert got.tolist() == [20, 21, 22]
            dist.all_reduce(got := mine(), dist.ReduceOp.AVG)
            assert got.tolist() == [10, 11, 12]
            dist.reduce(got := mine(), 1)
            assert me != 1 or got.tolist() == [30, 33, 36]
            dist.reduce_scatter_tensor(got := empty(2), mine(6))
            assert got.tolist() == [30 + 6 * me, 33 + 6 * me]
            dist.all_gather(got := [empty(1) for _ in range(3)], mine(1))
            assert torch.cat(got).tolist() == [0, 10, 20]
            dist.gather(mine(1), got := [empty(1) for _ in range(3)] if me == 2 else None, 2)
            assert me != 2 or torch.cat(got).tolist() == [0, 10, 20]
            dist.scatter(got := empty(2), list(mine(6).split(2)) if me == 1 else None, 1)
            assert got.tolist() == [10 + 2 * me, 11 + 2 * me]
            dist.all_to_all_single(got := empty(3), mine())
            assert got.tolist() == [me, 10 + me, 20 + me]
            dist.all_to_all_single(got := empty(3 * me), mine(), [me] * 3, [0, 1, 2])
            assert got.tolist() == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][me]
            ring = [dist.P2POp(dist.isend, mine(), (me + 1) % 3), dist.P2POp(dist.irecv, got := empty(3), (me - 1) % 3)]
            [each.wait() for each in dist.batch_isend_irecv(ring)]
            assert got[0].item() == 10 * ((me - 1) % 3)
            dist.all_gather_object(got := [None] * 3, {"rank": me})
            assert got == [{"rank": each} for each in range(3)]

            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).npu())
            model(mine()[None]).sum().backward()
            torch.testing.assert_close(model.module.weight.grad.tolist(), [[10.0, 11.0, 12.0]])
            dist.destroy_process_group()

        ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(each,)) for each in range(3)]
        [each.start() for each in ranks]
        [each.join() for each in ranks]
        assert [each.exitcode for each in ranks] == [0] * 3
        """,
        "--check",
    )
    assert finished.status == 0, finished
