"""Queues a task from Python that runs inside the emulated program."""

import ctypes
import functools

import torch

from . import LIBRARY_FILE


def launch(name: str, function: str, *texts: bytes, stream: int) -> None:
    """Call a function of the shim that takes these texts and then a stream, and raise if it fails."""
    # Asking for a stream's handle lets torch_npu's own queue drain, which keeps the order. The device does not wait.
    _ = torch.get_device_module("npu").current_stream().npu_stream
    if getattr(_shim(), function)(*texts, ctypes.c_void_p(stream)):
        raise RuntimeError(f"{name}: {_shim().aclGetRecentErrMsg().decode(errors='replace')}")


@functools.cache
def _shim() -> ctypes.CDLL:
    shim = ctypes.CDLL(LIBRARY_FILE)
    shim.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return shim
