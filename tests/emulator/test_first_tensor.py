"""The checker asks torch_npu for news of its blocks through a variable, which must leave no trace in the program."""

import ctypes
import itertools
import os

import torch


def test_the_environment_that_another_thread_may_be_reading_is_not_changed(npu_fresh):
    def body(npu):
        c = ctypes.CDLL(None)
        c.getenv.restype = ctypes.c_char_p
        os.environ["LD_PRELOAD"] = "libm.so.6"
        being_read = ctypes.POINTER(ctypes.c_void_p)(
            ctypes.c_void_p.from_address(ctypes.c_void_p.in_dll(c, "environ").value)
        )

        def entries():
            return list(itertools.takewhile(bool, being_read))

        before = entries()
        torch.ones(1).npu()
        return entries() == before, c.getenv(b"LD_PRELOAD")

    assert npu_fresh(body, races="fail")[0].value == (True, b"libm.so.6")
