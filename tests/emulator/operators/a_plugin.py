"""The plugin of own_operators.py. It replaces operators that are easy to call, some of them wrongly."""

import sys

import torch

from npu_cts.operators import library_operator, operator

ON_ONE = "tensor self, out tensor out"


@operator("aclnnSinh", ON_ONE, types="float32", workspace=lambda given: 1 << 20)
def plus_ten(self):
    return self + 10


@operator("aclnnInplaceSinh", "inout tensor self")
def plus_ten_in_place(self):
    self += 10


@operator("aclnnRoll", "tensor self, ints shifts, ints dims == [0], out tensor out")
def shifts_alone(self, shifts, like):
    return torch.full(like.shape, shifts[0])


@library_operator("tests::double")
def double(x):
    return x * 2, x.sum()


@library_operator("tests::add_into")
def add_into(target, sources, *, factor=1):
    target += sum(sources) * factor


library_operator("tests::shapeless")(lambda x: x)

operator("aclnnAcos", ON_ONE)(lambda self: 1 / 0)
operator("aclnnAsin", ON_ONE)(lambda self: sys.exit(1))
operator("aclnnAtan", ON_ONE)(lambda self: None)
operator("aclnnCosh", ON_ONE)(lambda self: (self, self))
operator("aclnnTan", ON_ONE)(lambda self: self.sum())
operator("aclnnErf", ON_ONE)(lambda self: self.erf_())
operator("aclnnErfc", ON_ONE)(lambda: None)
operator("aclnnSinc", ON_ONE, workspace=lambda given: -1)(torch.sinc)
operator("aclnnAtan2", ON_ONE)(torch.atan2)
operator("aclnnExp2", "tensor self, tensor spare, out tensor out")(torch.exp2)
operator("aclnnTril", "tensor self, tensor diagonal, out tensor out")(torch.tril)
operator("aclnnFlip", "tensor self, scalar dims, out tensor out")(torch.flip)
operator("aclnnHardshrink", "tensor self, i64 setting, out tensor out")(torch.hardshrink)
