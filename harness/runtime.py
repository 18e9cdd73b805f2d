"""What a case's body is given: the shape of `torch.npu`, with its process groups and operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

Model = Callable[[list[Any]], Sequence[Any]]
"""It takes its tensors and ints in one list, and empties that list."""


class Stream(Protocol):
    @property
    def stream_id(self) -> int: ...
    @property
    def device_index(self) -> int: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def record_event(self, event: Any = None) -> Any: ...
    def wait_event(self, event: Any) -> None: ...
    def wait_stream(self, other: Any, /) -> None: ...


class Event(Protocol):
    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...
    def elapsed_time(self, end: Any, /) -> float: ...


class ExternalEvent(Protocol):
    def record(self, stream: Any = None) -> None: ...
    def wait(self, stream: Any = None) -> None: ...
    def reset(self, stream: Any = None) -> None: ...


class Graph(Protocol):
    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None: ...
    def capture_end(self) -> None: ...
    def replay(self) -> None: ...
    def update(self, cpu_update_input: Sequence[Mapping[str, Any]]) -> None: ...
    def reset(self) -> None: ...
    def pool(self) -> Any: ...


class Work(Protocol):
    def wait(self) -> Any: ...


class Group(Protocol):
    """A process group over every rank, with the stream getters of its HCCL backend."""

    def get_coll_stream_id(self, device: torch.device) -> int: ...
    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int) -> int: ...
    def all_reduce(self, tensor: Any, async_op: bool = False) -> Work | None: ...
    def send(self, tensor: Any, peer: int) -> None: ...
    def recv(self, tensor: Any, peer: int) -> None: ...


class Runtime(Protocol):
    """Members with no docstring are those of `torch.npu` or `torch_npu`."""

    rank: int
    world_size: int

    @property
    def device(self) -> torch.device:
        """The current device, for the calls that take one. Make tensors with the next three methods."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """An uninitialised tensor on the current device."""

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of a CPU tensor on the current device."""

    def empty_pinned(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """An uninitialised tensor in pinned host memory."""

    device_count: Callable[[], int]
    current_device: Callable[[], int]
    set_device: Callable[[int], None]
    synchronize: Callable[..., None]

    Stream: Callable[..., Stream]
    Event: Callable[..., Event]
    ExternalEvent: Callable[[], ExternalEvent]
    current_stream: Callable[..., Any]
    default_stream: Callable[..., Any]
    set_stream: Callable[[Any], None]
    stream: Callable[[Any], AbstractContextManager[Any]]

    def stream_with_id(self, stream_id: int) -> Any:
        """The current device's stream of that id."""

    memory_stats: Callable[..., Mapping[str, int]]
    host_memory_stats: Callable[[], Mapping[str, int]]
    empty_cache: Callable[[], None]
    host_empty_cache: Callable[[], None]

    NPUGraph: Callable[[], Graph]
    graph: Callable[..., AbstractContextManager[Any]]
    graph_pool_handle: Callable[[], Any]
    npu_fused_infer_attention_score_v2: Callable[..., tuple[torch.Tensor, torch.Tensor]]

    def graphify(self, model: Model, *, outputs: int, plan: Any = None, static_inputs: Sequence[int] = ()) -> Model:
        """`model` through the graph tree, for inference, with no compiler. It returns `outputs` values."""

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """torch.compile with dynamic shapes, the ascendc backend and graph trees."""

    def mark_step_begin(self) -> None:
        """torch.compiler.npugraph_mark_step_begin."""

    def new_group(self) -> Group:
        """A group that has run nothing yet. Every rank must call this."""
