"""Settings reach forked workers, and each rank's logs come back."""

import pytest

CASES = """
    import ctypes, logging, os, threading
    import pytest
    from npu_cts.fixtures import torch

    LINE = "NPUGRAPH Capture device="

    def captures(npu):
        with npu.graph(npu.NPUGraph()):
            pass

    def test_graph_logs_by_option_are_per_rank_and_do_not_last(npu_ranks):
        for result in npu_ranks(lambda npu: npu.rank and captures(npu), ranks=2, logs=True):
            result.log.assert_count(LINE, result.rank)
        result.log.assert_fields(LINE, device=1, auto_dispatch=False)

        _, result = npu_ranks(captures, ranks=2)
        with pytest.raises(AssertionError, match="nothing was being captured"):
            result.log.assert_absent(LINE)

    def test_graph_logs_by_api(npu_ranks):
        def body(npu):
            import torch
            torch._logging.set_logs(cudagraphs=True)
            captures(npu)
            torch._logging.set_logs()

        (result,) = npu_ranks(body)
        result.log.assert_count(LINE, 1)
        result.log.assert_absent("NPUGRAPH Replay")

    @pytest.mark.parametrize("variable", ["TORCH_LOGS", "TORCH_NPU_LOGS"])
    def test_graph_logs_by_a_variable_that_is_read_at_import(npu_ranks, variable):
        npu_ranks(captures, env={variable: "cudagraphs"})[0].log.assert_count(LINE, 1)
        npu_ranks(lambda npu: None, env={variable: "cudagraphs"})[0].log.assert_absent(LINE)

    def test_other_loggers_and_helper_threads(npu_ranks):
        def body(npu):
            logging.getLogger("app").setLevel(logging.INFO)
            helper = threading.Thread(target=logging.getLogger("app.part").info, args=("n=%d", 3))
            helper.start()
            helper.join()

        (result,) = npu_ranks(body)
        result.logged("app", logging.INFO).assert_fields("n=", n=3)
        result.logged("app", logging.INFO).assert_absent("other")
        for log in (result.logged("app"), result.logged("misspelt", logging.INFO)):
            with pytest.raises(AssertionError, match="nothing was being captured"):
                log.assert_absent("other")

    def test_native_output_belongs_to_its_rank_and_its_case(npu_ranks, npu_stack):
        def body(npu, word):
            libc = ctypes.CDLL(None)
            libc.fputs(f"{word} from {npu.rank}\\n".encode(), ctypes.c_void_p.in_dll(libc, "stderr"))
            libc.printf(b"buffered\\n")

        npu_ranks(body, "earlier", ranks=2)
        for result in npu_ranks(body, "later", ranks=2):
            result.stderr.assert_count(f"later from {result.rank}", 1)
            result.stderr.assert_absent("earlier")
            result.stdout.assert_present("buffered")
            if npu_stack.torch_npu:
                result.stderr.assert_absent(f"from {1 - result.rank}")

    def test_workers_are_reused_only_with_equal_settings(npu_ranks, npu_fresh, monkeypatch):
        def pid(runner, **options):
            return runner(lambda npu: os.getpid(), **options)[0].value

        first = pid(npu_ranks)
        assert pid(npu_ranks) == first
        others = [pid(npu_fresh), pid(npu_fresh), pid(npu_ranks, env={"TASK_QUEUE_ENABLE": "0"})]
        monkeypatch.setenv("STREAMS_PER_DEVICE", "8")
        assert len({first, *others, pid(npu_ranks)}) == 5

    def test_each_variable_that_is_set_after_the_fork_takes_effect(npu_fresh):
        def value(body, ranks=1, **env):
            return npu_fresh(body, ranks=ranks, env=env)[0].value

        def idle_after_an_operator(npu):
            order = []
            tensor, flag, other = npu.to_device(torch.ones(1)), npu.ExternalEvent(), npu.Stream()
            flag.wait()
            opener = threading.Timer(1, lambda: (order.append("opened"), flag.record(other)))
            opener.start()
            tensor.add_(1)
            order.append("returned")
            opener.join()
            return order[0] == "opened"

        def transfer_streams(npu):
            group = npu.new_group()
            (group.recv if npu.rank else group.send)(npu.empty([1]), 1 - npu.rank)
            return group.get_p2p_stream_id(npu.device, 1 - npu.rank, 1)

        assert value(idle_after_an_operator, ASCEND_LAUNCH_BLOCKING="1") and not value(idle_after_an_operator)
        assert value(transfer_streams, 2) == -1 != value(transfer_streams, 2, P2P_HCCL_BUFFSIZE="0")
        assert value(lambda npu: npu.new_group().get_coll_stream_id(npu.device), TORCH_HCCL_HIGH_PRIORITY="1") == 128
        with pytest.raises(RuntimeError, match="should be 0, 1 or 2"):
            value(lambda npu: npu.to_device(torch.ones(1)).add_(1).item(), TASK_QUEUE_ENABLE="3")

    def test_the_fork_server_has_one_thread(npu_fresh):
        assert npu_fresh(lambda npu: os.listdir(f"/proc/{os.getppid()}/task"))[0].value.__len__() == 1

    @pytest.mark.parametrize(
        "options", [{"ranks": 0}, {"ranks": 2, "cards": 1}, {"timeout": 0}, {"schedule": "soon"}, {"env": {"A": 1}}]
    )
    def test_bad_options(npu_ranks, options):
        with pytest.raises(ValueError, match="must be|neither a seed"):
            npu_ranks(print, **options)
"""


@pytest.mark.long
@pytest.mark.parametrize("target", ["reference", "emulated"])
def test_settings_and_logs(project, target):
    project.write("test_it.py", CASES)
    finished = project.pytest(f"--npu-target={target}")
    assert list(finished.outcomes.values()) == ["passed"] * 14, finished
