"""The installed torch_npu as a Runtime. Nothing here depends on whether the CANN beneath it is real."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import itertools
import mmap
import os
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from npu_cts.emulator.device.findings import Finding
from npu_cts.emulator.device.stacks import Platform, series_of
from npu_cts.emulator.protocol.signatures import VALUE_WAIT_CALLS
from npu_cts.emulator.shim import MARKER_SYMBOL
from npu_cts.emulator.shim.building import find_compiler
from npu_cts.emulator.triton import stand_in
from npu_cts.emulator.triton.imports import has_cann_language, has_triton_ascend
from npu_cts.support.errors import SetupError

from ...catalogue.stack import Stack
from .. import Target, cann
from ..runtime import Model, Runtime
from . import Placement, carrying, installed_package

_COMPILER = "ascendc"
_SMALL_PAGE = 4096
_FEATURE_NOT_SUPPORTED = 207000
_SECONDS_FOR_THE_TASK_QUEUE = 2
_FROM_TORCH_NPU = """
    device_count current_device set_device synchronize Stream Event ExternalEvent current_stream default_stream
    set_stream stream memory_stats host_memory_stats empty_cache host_empty_cache NPUGraph graph graph_pool_handle
    SyncLaunchStream manual_seed mem_get_info memory_snapshot is_current_stream_capturing reset_peak_memory_stats
    reset_accumulated_memory_stats
""".split()


def preload() -> None:
    with contextlib.suppress(ImportError):  # Without its tree, a build fails just the cases that use the tree.
        _tree()
    _ = installed_package().has_ascendc  # Or each worker that uses the tree would search the package's files.


@functools.cache
def _tree() -> Any:
    """Import the graph tree in a way that keeps the known defect tree-state-is-freed out of every case.

    In some releases the tree and PyTorch's own stash their state under the same keys, and the second to be imported
    takes away a reference that the first still needs. So PyTorch's comes first, and is given one to spare.
    """
    if (module := installed_package().tree_module) is None:
        raise ImportError("no module of torch_npu has the graph tree")
    for state in vars(importlib.import_module("torch._inductor.cudagraph_trees").local).values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))
    return importlib.import_module(module)


def _cann() -> ctypes.CDLL:
    return ctypes.CDLL("libascendcl.so")


def _cann_is_at_least(version: str) -> bool:
    """Prefer torch_npu's own comparison, as that decides what it does with a pre-release of CANN."""
    if compare := getattr(torch_npu.npu.utils, "_is_gte_cann_version", None):
        return bool(compare(version, "CANN"))
    return series_of(_platform().cann) >= series_of(version)


def _has_expandable_pinned_memory(platform: Platform) -> bool:
    """Apply torch_npu's own rule. Where it fails, the key is accepted, and turned off with a warning."""
    has_driver = series_of(platform.driver) >= (25, 5) or platform.soc_name.startswith("Ascend950")
    return _cann_is_at_least("8.5.0") and has_driver


def _has_interprocess_events(platform: Platform) -> bool:
    """Apply torch_npu's own rule. It ends with a trial, which an older driver and the 950DT fail."""
    has_pages = mmap.PAGESIZE == _SMALL_PAGE or series_of(platform.driver) >= (26, 0)
    has_calls = hasattr(torch_npu.npu.Event, "ipc_handle") and hasattr(_cann(), "aclrtIpcGetEventHandle")
    return has_pages and has_calls and not platform.is_first_generation and not _cann_refuses_an_interprocess_event()


def _cann_refuses_an_interprocess_event() -> bool:
    """Ask CANN itself, so that a build which has broken such events keeps the feature and fails its cases."""
    try:
        cann.start()
        cann.call("aclrtDestroyEvent", cann.result_of("aclrtCreateEventExWithFlag", ..., cann.INTERPROCESS_EVENT))
    except cann.CannError as error:
        return error.status == _FEATURE_NOT_SUPPORTED
    return False


def _platform() -> Platform:
    name_of_chip, version_of = _cann().aclrtGetSocName, torch_npu.npu.utils.get_cann_version
    name_of_chip.restype = ctypes.c_char_p
    return Platform((name_of_chip() or b"unknown").decode(), version_of("CANN"), version_of("DRIVER"))


def _turn_jit_compile_off() -> None:
    """On a chip of the first generation it is on by default, and sends operators to CANN's legacy interface.

    Those cannot be captured, so programs that use graphs on such a chip turn it off too.
    """
    if _platform().is_first_generation:
        torch_npu.npu.set_compile_mode(jit_compile=False)


def _prepare_for_the_tree() -> None:
    _tree()
    # The first recording loads an inductor backend. After the default one, compile() cannot switch.
    if installed_package().has_ascendc:
        os.environ.setdefault("TORCHINDUCTOR_NPU_BACKEND", _COMPILER)


def _has_a_c_compiler() -> bool:
    with contextlib.suppress(SetupError):
        return bool(find_compiler())
    return False


def _can_generate_kernels() -> bool:
    """Triton's driver compiles an extension. The emulator makes up for what triton-ascend 3.2.0 lacks."""
    has_compiler = "CC" in os.environ or any(map(shutil.which, ("clang++", "g++")))
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    is_recent = has_cann_language() or hasattr(_cann(), MARKER_SYMBOL)
    return has_triton_ascend() and is_recent and has_compiler and has_headers


def _empty_task_queues() -> None:
    for device in cann.devices_in_use():
        with contextlib.suppress(RuntimeError):  # A queue that has failed holds nothing more.
            _ = torch_npu.npu.default_stream(device).npu_stream  # torch_npu empties the queue before it gives a handle.


def _store_of(placement: Placement) -> Any:
    if placement.store is None:
        # A file needs no port.
        return dist.FileStore(str(placement.shared_folder / "store"), -1)  # type: ignore[attr-defined]
    host, port, prefix = placement.store
    return dist.PrefixStore(prefix, dist.TCPStore(host, port))  # type: ignore[attr-defined]


class TorchNpuGroup:
    def __init__(self, group: Any) -> None:
        self.group = group
        self._backend = group._get_backend(torch.device("npu"))
        self._aborts = 0

    def get_coll_stream_id(self, device: torch.device) -> int:
        return int(self._backend.get_coll_stream_id(device))

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int) -> int:
        return int(self._backend.get_p2p_stream_id(device, peer, is_batched))

    def get_stream_id(self, p2p: bool = False, peer: int = -1) -> int:
        return int(self._backend._get_stream_id(p2p, peer))

    def abort_hccl_comm(self) -> None:
        # As reinit_process_group does. A rank that went on too early would read the old communicator's root.
        self._backend._delete_tcpstore_key()
        self._backend.abort_hccl_comm("a conformance case asked for it")
        self._aborts += 1
        store = dist.distributed_c10d._get_process_group_store(self.group)
        store.set(f"abort {self._aborts} of {self.group.rank()}", "done")
        store.wait([f"abort {self._aborts} of {rank}" for rank in range(self.group.size())])

    def all_reduce(self, tensor: torch.Tensor, async_op: bool = False) -> Any:
        return dist.all_reduce(tensor, group=self.group, async_op=async_op)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        dist.send(tensor, dist.get_global_rank(self.group, peer), group=self.group)

    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        dist.recv(tensor, dist.get_global_rank(self.group, peer), group=self.group)


class TorchNpuRuntime:
    def __init__(self, placement: Placement) -> None:
        (self.rank,) = placement.ranks
        self.world_size = placement.world_size
        self._placement = placement
        self._groups: list[TorchNpuGroup] = []
        self._store: Any = None
        self._starts = itertools.count()
        self._has_compiled = False

    def __getattr__(self, name: str) -> Any:
        # Looked up on use, so that a release that lacks one fails only the cases that need it.
        if name in _FROM_TORCH_NPU:
            return getattr(torch_npu.npu, name)
        if name in ("npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"):
            return getattr(torch_npu, name)
        raise AttributeError(f"a Runtime has no {name!r}")

    @property
    def device(self) -> torch.device:
        return torch.device("npu", torch_npu.npu.current_device())

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="npu")

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("npu")

    def empty_pinned(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def stream_with_id(self, stream_id: int) -> Any:
        current = torch_npu.npu.current_stream()
        return torch_npu.npu.Stream(
            stream_id=stream_id, device_index=current.device_index, device_type=current.device_type
        )

    def has_value_waits(self) -> bool:
        """A chip of the first generation refuses the calls, although its CANN exports them."""
        return all(hasattr(_cann(), name) for name in VALUE_WAIT_CALLS) and not _platform().is_first_generation

    def available_streams(self) -> int:
        torch_npu.npu.synchronize()  # CANN answers for the device of the calling thread's context.
        return cann.available_streams()

    def destroying_a_graph_frees_streams(self) -> bool:
        torch_npu.npu.synchronize()
        return cann.destroying_a_graph_frees_streams()

    def set_allocator_settings(self, text: str) -> None:
        torch_npu.npu.memory._set_allocator_settings(text)

    def update_stream_of(self, graph: Any) -> Any:
        return graph.graph_dispatch_mode.update_stream

    def scaled_dot_product_attention(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)

    def graphify(
        self,
        model: Model,
        *,
        outputs: int,
        plan: Any = None,
        static_inputs: Sequence[int] = (),
        mutated_inputs: Sequence[int] = (),
    ) -> Model:
        _prepare_for_the_tree()
        graphed: Model | None = None

        def call(inputs: list[Any]) -> Sequence[Any]:
            from torch._inductor.cudagraph_utils import PlaceholderInfo

            nonlocal graphed
            # The tree wants example inputs, to see which are ints.
            graphed = graphed or _tree().npugraphify_impl(
                carrying(plan, model),
                inputs,
                tuple(static_inputs),
                device_index=torch_npu.npu.current_device(),
                is_backward=False,
                is_inference=True,
                mutated_input_idxs=tuple(mutated_inputs),
                placeholders=[PlaceholderInfo(f"input {index}", None, [], None) for index in range(len(inputs))],
                stack_traces=[None] * outputs,
            )
            return graphed(inputs)

        return call

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self._has_compiled = True
        options: dict[str, Any] = {"npu_backend": _COMPILER, "triton.cudagraphs": True}
        return torch.no_grad()(torch.compile(function, dynamic=True, fullgraph=True, options=options))

    def compile_kernels(self, function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
        _tree()
        self._has_compiled = True
        # The key of inductor's cache leaves out torch_npu's code, so an entry may be another build's.
        options: dict[str, Any] = {"triton.cudagraphs": True, "graph_partition": True, "fx_graph_cache": False}
        return torch.compile(function, dynamic=dynamic, fullgraph=True, options=options)

    def compile_npugraphs(
        self, function: Callable[..., torch.Tensor], dynamic: bool = False
    ) -> Callable[..., torch.Tensor]:
        _prepare_for_the_tree()
        self._has_compiled = True
        return torch.compile(function, backend="npugraphs", dynamic=dynamic, fullgraph=True)

    def reset_compiler(self) -> None:
        torch._dynamo.reset()

    @contextlib.contextmanager
    def rerecord_limit(self, limit: int) -> Iterator[None]:
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        # The tree has no limit while modules are inlined.
        setting = {"triton.cudagraph_unexpected_rerecord_limit": limit}
        with dynamo.patch(inline_inbuilt_nn_modules=False), inductor.patch(setting):
            yield

    def mark_step_begin(self) -> None:
        torch.compiler.npugraph_mark_step_begin()  # type: ignore[attr-defined]

    def distributed(self) -> Any:
        if not dist.is_initialized():
            # Each start has keys of its own, or a quick rank would read those of the start before.
            self._store = self._store or _store_of(self._placement)
            store = dist.PrefixStore(f"start {next(self._starts)}", self._store)  # type: ignore[attr-defined]
            dist.init_process_group("hccl", store=store, rank=self.rank, world_size=self.world_size)
        return dist

    def new_group(self, ranks: Sequence[int] | None = None, buffer_name: str | None = None) -> TorchNpuGroup:
        self.distributed()
        options = None
        if buffer_name is not None:
            options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
            options.hccl_config = {"hccl_buffer_name": buffer_name}
        group = dist.new_group(ranks, backend="hccl", pg_options=options, use_local_synchronization=ranks is not None)
        self._groups.append(TorchNpuGroup(group))
        return self._groups[-1]

    def forget_graphs_and_groups(self) -> None:
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.pop().group)
        if tree := sys.modules.get(installed_package().tree_module or ""):
            tree.reset_npugraph_trees()
        if self._has_compiled:
            torch._dynamo.reset()
            self._has_compiled = False


class Backend:
    def __init__(self, placement: Placement) -> None:
        emulated = hasattr(_cann(), MARKER_SYMBOL)
        if emulated != (placement.target is Target.EMULATED):
            loaded = "the emulator's CANN" if emulated else "a real CANN"
            raise SetupError(f"the target is {placement.target.value}, but torch_npu has loaded {loaded}")
        self._runtime = TorchNpuRuntime(placement)
        self._machine = placement.machine
        # The setting starts the device, so it waits until a case has done that.
        torch_npu.npu._lazy_call(_turn_jit_compile_off)

    def runtime(self, rank: int) -> Runtime:
        return self._runtime

    def leave(self, rank: int) -> None:
        if self._machine.watches_calls:
            # A body may leave its card broken on purpose, and no call of ours may use up an injection.
            self.hand_over(rank)
        elif torch_npu.npu.is_initialized():
            torch_npu.npu.synchronize()
            torch_npu.npu.set_stream(torch_npu.npu.default_stream())
            # Asking from another device could meet the known defect default-stream-of-unused-device.
            torch_npu.npu.set_device(rank)
            torch_npu.npu.set_stream(torch_npu.npu.default_stream())
            # Work that is left on any card belongs to this body, and must be judged with it.
            for device in cann.devices_in_use() if hasattr(_cann(), "aclrtGetPrimaryCtxState") else [rank]:
                torch_npu.npu.synchronize(device)
            self._runtime.forget_graphs_and_groups()

    def hand_over(self, rank: int) -> None:
        # The task queue may be held up for ever, in a call that waits for another rank.
        if hasattr(_cann(), MARKER_SYMBOL) and torch_npu.npu.is_initialized():
            (emptying := threading.Thread(target=_empty_task_queues, daemon=True)).start()
            emptying.join(_SECONDS_FOR_THE_TASK_QUEUE)

    def take_findings(self) -> Sequence[Finding]:
        return ()  # Under emulation the server has them.

    def trace(self) -> str | None:
        return None

    def clear_trace(self) -> None:
        pass

    def probe(self) -> Stack:
        """Features are found by their presence, never by their behaviour, so that a broken one still counts."""
        package, platform = installed_package(), _platform()
        hccl = getattr(getattr(torch_npu._C, "_distributed_c10d", None), "ProcessGroupHCCL", None)
        present = package.features() | {
            "coll-stream-id": hasattr(hccl, "get_coll_stream_id"),
            "pinned-background-threads": "pinned_use_background_threads" in package.allocator_keys,
            "value-wait": self._runtime.has_value_waits(),
            "default-device": _cann_is_at_least("8.3.RC1"),
            "expandable-pinned": _has_expandable_pinned_memory(platform),
            "cross-card-wait": platform.has_cross_card_waits,
            "fused-attention": not platform.is_first_generation,
            "atb": hasattr(torch.ops.atb, "_npu_paged_attention_get_workspace"),
            "c-compiler": _has_a_c_compiler(),
            "cann-8.5": _cann_is_at_least("8.5.0"),
            "grouped-batches": _cann_is_at_least("9.0.0") and not (platform.is_first_generation or platform.is_a_950),
            "conditional-tasks": platform.has_conditional_tasks,
            "generated-kernels": _can_generate_kernels() and not platform.is_first_generation,
            "pool-options": "use_on_oom" in inspect.signature(torch_npu.npu.MemPool.__init__).parameters,
            "graph-conditions": hasattr(torch_npu.npu.NPUGraph, "begin_capture_to_if_node"),
            "external-streams": hasattr(torch_npu.npu, "ExternalStream"),
            "graph-handlers": hasattr(getattr(torch_npu.npu, "NpuGraphOpHandler", None), "UPDATE_SPECS"),
            "graph-tensor-dumps": hasattr(torch.ops.npu, "print_npugraph_tensor"),
            "interprocess-events": _has_interprocess_events(platform),
            "readable-fraction": hasattr(torch_npu.npu, "get_per_process_memory_fraction"),
            "super-kernel-options": hasattr(torch_npu.npu.NPUGraph, "super_kernel_optimize"),
            "training-attention": not (platform.is_first_generation or platform.soc_name.startswith("Ascend950")),
            "triton": has_triton_ascend(),
            "whole-api": True,
        }
        # Recording imports an inductor backend, and of those only ascendc does without Triton.
        can_record = package.has_ascendc or has_triton_ascend() or stand_in.is_installed()
        present["graph-tree"] = can_record and package.tree_module is not None
        features = frozenset(name for name, found in present.items() if found)
        dialect, keys = package.dialect, package.allocator_keys
        cards = torch_npu.npu.device_count()
        beneath = platform.soc_name, platform.padding, platform.cann, platform.driver
        return Stack(str(torch.__version__), torch_npu.__version__, cards, features, dialect, keys, *beneath)
