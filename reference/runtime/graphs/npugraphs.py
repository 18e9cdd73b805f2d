"""torch.compile's npugraphs backend: a function's forward and backward passes, each through the tree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..tensors import DeviceTensor
from .log import log
from .nodes import Mode, Model
from .tree import Forest

TensorFunction = Callable[..., torch.Tensor]


def compile_function(forest: Forest, function: TensorFunction) -> TensorFunction:
    """`function` returns one tensor. It takes tensors, and for inference also ints."""
    variants: dict[str, TensorFunction] = {}

    def call(*args: Any) -> torch.Tensor:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        guards = str([training, *((each.shape, each.dtype, each.device) for each in tensors)])
        if guards not in variants:
            variants[guards] = _variant(forest, function, args, training)
        forest.begin_compiled_call()
        return variants[guards](*args)

    return call


class _CpuWatch(TorchDispatchMode):
    saw_cpu = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_cpu |= any(isinstance(each, torch.Tensor) and each.is_cpu for each in tree_leaves((args, kwargs)))
        return func(*args, **kwargs)


def _computes_on_cpu(function: Callable[..., Any], shapes: Sequence[Any]) -> bool:
    """A replay would not repeat that."""
    watch = _CpuWatch()  # type: ignore[no-untyped-call]
    with watch:
        function(*shapes)
    if watch.saw_cpu:
        log.info("NPUGraph: skipped, as it has a CPU node")
    return watch.saw_cpu


def _variant(forest: Forest, function: TensorFunction, args: Sequence[Any], training: bool) -> TensorFunction:
    shapes = tree_map_only(DeviceTensor, DeviceTensor.as_meta, args)
    if _computes_on_cpu(function, shapes):
        return function
    if not training:
        inference = forest.graphify(_boxed(lambda *inputs: [function(*inputs)]))
        return lambda *inputs: inference(list(inputs))[0]

    def gradients(gradient: torch.Tensor, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        """It computes the forward pass again, so only the inputs are saved."""
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            return torch.autograd.grad(function(*leaves), leaves, gradient)

    if _computes_on_cpu(gradients, [function(*shapes), *shapes]):
        return function
    forward = forest.graphify(_boxed(lambda *inputs: [function(*inputs)]), mode=Mode.FORWARD)
    backward = forest.graphify(_boxed(gradients), mode=Mode.BACKWARD)

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
            ctx.save_for_backward(*inputs)
            return forward(list(inputs))[0]

        @staticmethod
        def backward(ctx: Any, *output_gradients: torch.Tensor) -> Any:
            return tuple(backward([*output_gradients, *ctx.saved_tensors]))

    return Graphed.apply


def _boxed(function: Callable[..., Sequence[Any]]) -> Model:
    def model(inputs: list[Any]) -> Sequence[Any]:
        arguments = inputs.copy()
        inputs.clear()
        return function(*arguments)

    return model
