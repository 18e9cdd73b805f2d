"""Each form is in order with its caller's stream, keeps its tensors while it needs them, and can be captured."""

import contextlib
import functools
import time
from dataclasses import replace

import pytest

from npu_cts.fixtures import EXACT, assert_close, torch
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.collectives.calls import Call
from npu_cts.suites.collectives.forms import FORMS
from npu_cts.suites.collectives.groups import ENVIRONMENT, everyone, is_new_to_this_worker, on_few_cards
from npu_cts.suites.collectives.strategies import forms, forms_of
from npu_cts.suites.collectives.trials import Trial, check_call
from npu_cts.suites.gates import gate

pytestmark = pytest.mark.npu
ON_THE_DEVICE = [name for name in FORMS if name != "gather"]
"""torch_npu's gather makes the host wait, so it cannot be issued behind a gate."""
_SCRIBBLE, _SPARE_BLOCKS = 55, 12
_SECONDS_TO_ISSUE, _SECONDS_TO_CAPTURE = 1, 10


def warmed_up(npu, form, **changes):
    """Return a call of the form, once it has run. A group's first call of a kind makes the host wait for its peers."""
    call = Call(form, everyone(npu), root=1, rows=(2, 1, 3) * FORMS[form].uneven, is_async=True)
    if is_new_to_this_worker(call := replace(call, **changes)):
        check_call(npu, call)
    return call


def check_order(npu, call, holding):
    """The inputs get their numbers just before the call, and lose them just after it, when the outputs are read."""
    trial, stream = Trial(npu, call), npu.Stream()
    numbers = [tensor.clone() for tensor in trial.inputs]
    for tensor in trial.inputs:
        tensor.zero_()
    npu.synchronize()
    with npu.stream(stream), holding(npu):
        for tensor, its_numbers in zip(trial.inputs, numbers, strict=True):
            tensor.copy_(its_numbers)
        trial.run()
        seen = [tensor.clone() for tensor in trial.outputs]
        for tensor in trial.inputs:
            tensor.zero_()
    stream.synchronize()
    tolerance = None if trial.form.reduces else EXACT
    for output, expected in zip(seen, trial.expected, strict=False):
        assert_close(output, expected, tolerance, f"an output of {call.form}, as the caller's next operator saw it")


@pytest.mark.parametrize("form", forms())
@pytest.mark.npu_requirement("group.follows-caller", "group.wait")
def test_a_call_is_in_order_with_its_callers_stream_and_does_not_hold_the_host(npu_ranks, form):
    def body(npu):
        call, holding = warmed_up(npu, form), gate if form in ON_THE_DEVICE else contextlib.nullcontext
        for is_async in (True, False):
            check_order(npu, replace(call, is_async=is_async), holding)

    npu_ranks(body, **on_few_cards(npu_ranks))


@pytest.mark.npu_requirement("group.wait")
def test_a_gather_does_not_hold_the_host(npu_ranks):
    def body(npu):
        trial = Trial(npu, warmed_up(npu, "gather"))
        try:
            with symptom_of("gather-holds-the-host"), gate(npu, seconds=_SECONDS_TO_ISSUE):
                trial.run()
        finally:
            trial.check()

    npu_ranks(body, **on_few_cards(npu_ranks))


@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.wait")
def test_the_future_of_a_work_orders_its_callback_and_its_waiter(npu_ranks):
    def body(npu):
        trial = Trial(npu, warmed_up(npu, "all_reduce"))
        with gate(npu):
            (work,) = trial.issue()
            tripled = work.get_future().then(lambda future: future.value()[0] * 3).wait()
            seen = tripled + 1
        assert_close(seen, trial.expected[0] * 3 + 1)

    npu_ranks(body, **on_few_cards(npu_ranks))


def overwrites_new_tensors(npu, call, drop):
    """Free some of the call's tensors while it is held up, and make new ones. Tell whether it writes to those."""
    earlier, trial, side = Trial(npu, call), Trial(npu, call), npu.Stream()
    npu.synchronize()
    with gate(npu, side):
        with npu.stream(side):
            works = earlier.issue()
        works += trial.issue()
        # Each tensor of a call takes one of the allocator's smallest blocks, as these do.
        scribbles = [npu.empty([8]).fill_(_SCRIBBLE) for _ in range(drop(trial) + _SPARE_BLOCKS)]
        npu.current_stream().query()  # It lets torch_npu's own queue drain.
    for work in works:
        work.wait()
    npu.synchronize()
    trial.check_outputs()
    return bool((torch.cat(scribbles).cpu() != _SCRIBBLE).any())


def check_lifetimes(npu, form, defects):
    """Half of the ranks free their outputs too. A functional form has none yet, and all_to_all has its own case."""
    call = warmed_up(npu, form)
    for half in (0, 1):
        frees_outputs = npu.rank % 2 == half and not form.startswith("functional") and form != "all_to_all"
        drop = functools.partial(Trial.drop, outputs_too=frees_outputs)
        if form.startswith("batch") and "batch-keeps-one-tensor" in defects:  # That defect has its own case.
            drop = Trial.drop_first_input
        assert not overwrites_new_tensors(npu, call, drop), f"{form} wrote to tensors that were made later"


@pytest.mark.npu_requirement("group.keeps-tensors")
def test_the_outputs_of_an_all_to_all_are_not_reused_before_it_has_written_them(npu_ranks):
    def body(npu):
        return overwrites_new_tensors(
            npu, warmed_up(npu, "all_to_all"), functools.partial(Trial.drop, outputs_too=True)
        )

    results = npu_ranks(body, races="report", **on_few_cards(npu_ranks))
    found = results[0].race_findings
    is_of_freed_outputs = all(finding.kind == "lifetime" and finding.accesses[0].writes for finding in found)
    with symptom_of("all-to-all-frees-outputs", only_if=is_of_freed_outputs):
        assert not any(result.value for result in results), "it wrote to tensors that were made later"
        assert not found


@pytest.mark.parametrize("form", forms(ON_THE_DEVICE))
@pytest.mark.npu_requirement("group.keeps-tensors")
def test_a_tensor_that_is_freed_during_its_call_is_not_reused(npu_ranks, npu_stack, form):
    npu_ranks(check_lifetimes, form, npu_stack.defects, **on_few_cards(npu_ranks))


@pytest.mark.parametrize("mode", ["0", "2", "3"])
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.keeps-tensors")
def test_no_mode_of_memory_reuse_frees_a_tensor_early(npu_ranks, npu_stack, mode):
    def body(npu, defects):
        for form in names:
            check_lifetimes(npu, form, defects)

    # The other forms keep their tensors with the same code as one of these.
    names = ["all_reduce", "all_gather", "scatter", "reduce_scatter", "all_to_all", "all_to_all_single"]
    names += ["send_and_recv", "batch", "coalescing_all_gather"]
    npu_ranks(body, npu_stack.defects, **{**on_few_cards(npu_ranks, MULTI_STREAM_MEMORY_REUSE=mode), "ranks": 2})


@pytest.mark.npu_requirement("group.releases-tensors")
def test_no_form_keeps_its_tensors_once_it_has_been_waited_for(npu_ranks, npu_stack):
    def body(npu):
        def blocks_in_use():
            npu.synchronize()
            return npu.memory_stats()["allocation.all.current"]

        kept = {}
        for form in names:
            # That form returns a future, and a group lets go of its tensors only when a work is waited for.
            call = warmed_up(npu, form, is_async=form != "all_reduce_coalesced")
            before = blocks_in_use()
            Trial(npu, call).run()
            kept[form] = blocks_in_use() - before
        assert [form for form, count in kept.items() if count > 0] == []

    names = forms_of(npu_stack)
    npu_ranks(body, **on_few_cards(npu_ranks))


@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.core-limits")
def test_a_collective_keeps_to_the_cores_that_its_caller_may_use(npu_fresh):
    def body(npu):
        group, caller, limits = npu.new_group(), npu.Stream(), {"cube_core_num": 4, "vector_core_num": 8}
        torch.npu.set_stream_limit(caller, *limits.values())
        with npu.stream(caller):
            (trial := Trial(npu, Call("all_reduce", everyone(npu)), group.group)).run()
            trial.check()
        assert torch.npu.get_stream_limit(npu.stream_with_id(group.get_stream_id())) == limits

    npu_fresh(body, ranks=2, env=ENVIRONMENT)


def check_replays(npu, form):
    # The future that this form returns does not join its stream to the capture, and CANN refuses to end such a one.
    call, graph = warmed_up(npu, form, is_async=form != "all_reduce_coalesced"), npu.NPUGraph()
    captured = Trial(npu, call)
    with npu.graph(graph, stream=npu.Stream()):
        captured.run()
    for seed in (1, 2):
        step = Trial(npu, replace(call, seed=seed))
        for tensor, numbers in zip(captured.inputs, step.inputs, strict=True):
            tensor.copy_(numbers)
        graph.replay()
        captured.expected = step.expected
        captured.check_outputs()
    npu.synchronize()


@pytest.mark.parametrize("form", forms(ON_THE_DEVICE))
@pytest.mark.npu_captures
@pytest.mark.npu_requirement("group.capture")
def test_each_replay_of_a_captured_call_exchanges_new_numbers(npu_ranks, form):
    npu_ranks(check_replays, form, **on_few_cards(npu_ranks))


@pytest.mark.npu_captures
@pytest.mark.npu_requirement("group.capture")
def test_a_captured_gather_is_replayed_or_refused(npu_fresh):
    with contextlib.suppress(RuntimeError):  # A wrong result is an AssertionError.
        npu_fresh(check_replays, "gather", ranks=2)


@pytest.mark.npu_captures
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.capture-beside-work")
def test_a_capture_can_begin_while_a_collective_waits_for_a_rank(npu_fresh):
    def body(npu):
        trial, store = Trial(npu, warmed_up(npu, "all_reduce")), torch.distributed.distributed_c10d._get_default_store()
        graph, counter, stream = npu.NPUGraph(), npu.to_device(torch.zeros(1)).add_(1), npu.Stream()
        npu.synchronize()
        if npu.rank == 1:
            # It comes in the end whatever happens, so that no card is left stuck.
            deadline = time.monotonic() + _SECONDS_TO_CAPTURE
            while not store.check(["captured"]) and time.monotonic() < deadline:
                time.sleep(0.01)
            store.set("came", "")
        works = trial.issue()
        if npu.rank == 0:
            with npu.stream(stream):
                graph.capture_begin()
                counter += 1
                graph.capture_end()
            has_waited = store.check(["came"])
            store.set("captured", "")
        for work in works:
            work.wait()
        trial.check()
        with symptom_of("capture-awaits-collectives"):
            assert npu.rank == 1 or not has_waited, "the capture waited for the collective"

    npu_fresh(body, ranks=2, env=ENVIRONMENT)
