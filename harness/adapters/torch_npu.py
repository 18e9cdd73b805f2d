"""The installed torch_npu as a Runtime. Nothing here depends on whether the CANN beneath it is real."""

import ctypes
import importlib
import importlib.util
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_npu

from npu_cts.reference.device.findings import Finding
from npu_cts.reference.runtime.alloc_conf import Dialect

from ..emulator.shim import MARKER_SYMBOL
from ..errors import SetupError
from ..runtime import Model, Runtime
from ..stack import Stack
from ..targets import Target
from . import Placement, carrying

_TREE = "torch_npu.npu._graph_tree"
_COMPILER = "ascendc"
_FROM_TORCH_NPU = """
    device_count current_device set_device synchronize Stream Event ExternalEvent current_stream default_stream
    set_stream stream memory_stats host_memory_stats empty_cache host_empty_cache NPUGraph graph graph_pool_handle
""".split()


def preload() -> None:
    importlib.import_module(_TREE)


class TorchNpuGroup:
    def __init__(self, group: Any) -> None:
        self.group = group
        self._backend = group._get_backend(torch.device("npu"))

    def get_coll_stream_id(self, device: torch.device) -> int:
        return int(self._backend.get_coll_stream_id(device))

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int) -> int:
        return int(self._backend.get_p2p_stream_id(device, peer, is_batched))

    def all_reduce(self, tensor: torch.Tensor, async_op: bool = False) -> Any:
        return dist.all_reduce(tensor, group=self.group, async_op=async_op)

    def send(self, tensor: torch.Tensor, peer: int) -> None:
        dist.send(tensor, peer, group=self.group)

    def recv(self, tensor: torch.Tensor, peer: int) -> None:
        dist.recv(tensor, peer, group=self.group)


class TorchNpuRuntime:
    def __init__(self, placement: Placement) -> None:
        (self.rank,) = placement.ranks
        self.world_size = placement.world_size
        self._store = placement.shared_folder / "store"
        self._groups: list[TorchNpuGroup] = []
        self._has_compiled = False

    def __getattr__(self, name: str) -> Any:
        # Looked up on use, so that a release that lacks one fails only the cases that need it.
        if name in _FROM_TORCH_NPU:
            return getattr(torch_npu.npu, name)
        if name == "npu_fused_infer_attention_score_v2":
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

    def graphify(
        self,
        model: Model,
        *,
        outputs: int,
        plan: Any = None,
        static_inputs: Sequence[int] = (),
        mutated_inputs: Sequence[int] = (),
    ) -> Model:
        # The first recording loads an inductor backend. After the default one, compile() cannot switch.
        os.environ.setdefault("TORCHINDUCTOR_NPU_BACKEND", _COMPILER)
        graphed: Model | None = None

        def call(inputs: list[Any]) -> Sequence[Any]:
            from torch._inductor.cudagraph_utils import PlaceholderInfo

            nonlocal graphed
            # The tree wants example inputs, to see which are ints.
            graphed = graphed or importlib.import_module(_TREE).npugraphify_impl(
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

    def mark_step_begin(self) -> None:
        torch.compiler.npugraph_mark_step_begin()  # type: ignore[attr-defined]

    def new_group(self) -> TorchNpuGroup:
        if not dist.is_initialized():
            # A file needs no port.
            store = dist.FileStore(str(self._store), -1)  # type: ignore[attr-defined]
            dist.init_process_group("hccl", store=store, rank=self.rank, world_size=self.world_size)
        self._groups.append(TorchNpuGroup(dist.new_group(backend="hccl")))
        return self._groups[-1]

    def forget_graphs_and_groups(self) -> None:
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.pop().group)
        if _TREE in sys.modules:
            sys.modules[_TREE].reset_npugraph_trees()
        if self._has_compiled:
            torch._dynamo.reset()
            self._has_compiled = False


class Backend:
    def __init__(self, placement: Placement) -> None:
        emulated = hasattr(ctypes.CDLL("libascendcl.so"), MARKER_SYMBOL)
        if emulated != (placement.target is Target.EMULATED):
            loaded = "the emulator's CANN" if emulated else "a real CANN"
            raise SetupError(f"the target is {placement.target.value}, but torch_npu has loaded {loaded}")
        self._runtime = TorchNpuRuntime(placement)

    def runtime(self, rank: int) -> Runtime:
        return self._runtime

    def leave(self, rank: int) -> None:
        if torch_npu.npu.is_initialized():
            torch_npu.npu.synchronize()
            torch_npu.npu.set_stream(torch_npu.npu.default_stream())
            torch_npu.npu.set_stream(torch_npu.npu.default_stream(rank))
            torch_npu.npu.synchronize()
            self._runtime.forget_graphs_and_groups()

    def take_findings(self) -> Sequence[Finding]:
        return ()  # Under emulation the server has them.

    def probe(self) -> Stack:
        """Features are found by their presence, never by their behaviour, so that a broken one still counts."""
        package = Path(torch_npu.__file__).parent
        tree = (package / "npu/_graph_tree.py").read_text(encoding="utf-8")
        with (package / "lib/libtorch_npu.so").open("rb") as file:
            library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        present = {
            "ascendc-backend": (package / "_inductor/ascendc").is_dir(),
            "coll-stream-id": library.find(b"get_coll_stream_id") >= 0,
            "deferred-update": "defer_aclgraph_update" in tree,
            "pinned-background-threads": library.find(b"pinned_use_background_threads") >= 0,
            "tree-logs": "NPUGRAPH-TREE" in tree,
            "update-plan": "aclgraph_update_plan" in tree,
        }
        if library.find(b"Unrecognized CachingAllocator option") >= 0:
            dialect = Dialect.LEGACY
        else:
            dialect = Dialect.C10_EXTENDED if library.find(b"large_segment_size_mb") >= 0 else Dialect.C10
        features = frozenset(name for name, found in present.items() if found)
        return Stack(torch.__version__, torch_npu.__version__, torch_npu.npu.device_count(), features, dialect)
