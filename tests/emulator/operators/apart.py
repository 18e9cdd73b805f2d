"""Cases that need a process of their own.

Most show that what the emulator lacks or a card refuses fails at the user's line, and does no harm to later work.
"""

import multiprocessing
import os

import torch
import torch.distributed as dist

CASES = {}


def apart(**environment):
    def register(function):
        function.environment = environment
        CASES[function.__name__] = function
        return function

    return register


def refused(call, *fragments):
    """Nothing waits for the device here, so an error that came late would not be seen."""
    try:
        call()
    except RuntimeError as error:
        assert all(each in str(error) for each in fragments), str(error)  # noqa: PT017 - pytest is not at hand
    else:
        raise AssertionError(f"no error with {fragments}")


def later_work_is_right():
    assert (torch.ones(4).npu() * 2).cpu().tolist() == [2.0] * 4


def missing_operator():
    boxes = torch.ones(2, 4).npu()
    return torch.ops.npu.npu_gelu_mul(boxes)


@apart()
def a_missing_operator_is_named_and_harmless():
    refused(missing_operator, "operator aclnnGeluMul is not emulated", "--plugin", '@operator("aclnnGeluMul"')
    later_work_is_right()


@apart(TASK_QUEUE_ENABLE="0")
def the_same_with_no_task_queue():
    a_missing_operator_is_named_and_harmless()


@apart(TASK_QUEUE_ENABLE="2")
def where_torch_npus_own_thread_prepares_it_every_later_wait_fails():
    missing_operator()
    for _ in range(2):
        refused(torch.npu.synchronize, "operator aclnnGeluMul is not emulated")
    refused(later_work_is_right, "507011")


@apart()
def a_missing_operator_in_a_backward_pass_or_a_capture_is_harmless():
    x = torch.ones(2, 4).npu().requires_grad_()
    result = x * 2
    result.register_hook(lambda grad: missing_operator())
    refused(result.sum().backward, "aclnnGeluMul")
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        refused(lambda: torch.ops.npu.npu_gelu_mul(x.detach()), "aclnnGeluMul")
        result = x.detach() + 1
    graph.replay()
    assert result.sum().item() == 16


@apart()
def a_legacy_operator_is_harmless():
    refused(
        lambda: torch.ops.npu.npu_sign_bits_pack(torch.ones(8).npu(), 1), "legacy interface (aclop) is not emulated"
    )
    later_work_is_right()


@apart()
def an_option_or_a_type_that_is_not_emulated_is_harmless():
    query = torch.ones(1, 4, 16).half().npu()
    attend = torch.ops.npu.npu_fused_infer_attention_score
    refused(lambda: attend(query, query, query, pse_shift=query), "with pse_shift is not emulated")
    later_work_is_right()


@apart()
def types_that_a_card_refuses_are_refused():
    doubles, integers = torch.ones(2, 2, dtype=torch.float64, device="npu"), torch.ones(2, 2).int().npu()
    (doubles.float() @ doubles.float()).cpu()  # What was accepted for one type must not be taken for all.
    for call in (lambda: doubles @ doubles, lambda: torch.nn.functional.gelu(doubles), doubles.relu, doubles.tanh):
        refused(call, "161002", "and not float64")
    refused(lambda: integers @ integers, "161002", "float16, bfloat16, float32 here, and not int32")
    refused(
        lambda: torch.ops.npu.npu_gelu(torch.ones(2).to(torch.float8_e5m2).npu()), "910B does not compute in float8"
    )
    mask = torch.ones(2, 2, dtype=torch.bool).npu()
    refused(lambda: torch.ops.aten.native_dropout_backward(doubles.float(), mask, 2.0), "161002", "bits in uint8")
    assert (doubles + doubles).tolist() == [[2, 2], [2, 2]]


@apart()
def a_captured_cache_write_out_of_range_fails_the_next_wait():
    cache, slots, rows = torch.zeros(8, 2).npu(), torch.tensor([[7]]).npu(), torch.ones(1, 2).npu()
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        torch.ops.npu.npu_scatter_nd_update_(cache, slots, rows)
    graph.replay()
    assert cache[7].tolist() == [1, 1]
    slots += 1
    graph.replay()
    refused(torch.npu.synchronize, "507011", "[8] are outside 0..7")


@apart()
def attention_writes_over_its_workspace():
    query = torch.ones(1, 4, 16).half().npu()
    workspace = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(query, query, query).zero_()
    outputs = [torch.empty_like(query), torch.empty(1).npu()]
    torch.ops.npu.npu_fused_infer_attention_score.out(query, query, query, workspace=workspace, out=outputs)
    assert outputs[0].equal(query)
    assert workspace.nbytes >= 2 * query.nbytes
    assert workspace.cpu().view(torch.uint8).eq(0xFF).all()


@apart()
def torch_npus_compatible_forms_match_the_cpu():
    torch.npu.use_compatible_impl(True)
    x, functional = torch.randn(1, 2, 4, 6), torch.nn.functional
    for function in (functional.gelu, lambda each: functional.layer_norm(each, [6])):
        torch.testing.assert_close(function(x.npu()).cpu(), function(x))
    torch.testing.assert_close(*(functional.max_pool2d_with_indices(each, 2)[1].cpu().long() for each in (x, x.npu())))


@apart()
def a_stream_keeps_its_limit_on_cores():
    stream, limits = torch.npu.Stream(), {"cube_core_num": 3, "vector_core_num": 5}
    whole = torch.npu.get_stream_limit(stream)
    torch.npu.set_stream_limit(stream, 3, 5)
    assert torch.npu.get_stream_limit(stream) == limits != whole
    with torch.npu.stream(stream):
        later_work_is_right()
    torch.npu.reset_stream_limit(stream)
    assert torch.npu.get_stream_limit(stream) == whole


@apart()
def an_operator_reaches_a_communicator():
    def rank(me):
        torch.npu.set_device(me)
        dist.init_process_group("hccl", f"file://{os.getcwd()}/store", rank=me, world_size=2)
        name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(me)
        x = torch.full((2, 4), me + 1.0).half().npu()
        assert torch.ops.npu.npu_mm_all_reduce_base(x, x.T, name).tolist() == [[4 + 16] * 2] * 2
        dist.destroy_process_group()

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(each,)) for each in range(2)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    assert [each.exitcode for each in ranks] == [0, 0]
