"""The aclnn operators, each with the function that computes it. The parameters are as op-plugin passes them.

A parameter is `kind name`. The function gets them in order, but for these:
- `name=` is passed by that keyword, and `_name` is not passed;
- `out` and `out_…` take the results, in order. With none, the result goes to `self`;
- `updated_…` is passed, and the function writes to it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Operator:
    function: str
    """In reference.device.operators, else in torch, else an aten operator."""
    parameters: str


def _family(names: str, parameters: str = "") -> dict[str, Operator]:
    """Operators on `self` with the same parameters. A name is `Aclnn`, or `Aclnn:function` if that is not its lower
    case. With `+` before it, it has an in-place form too, and with `!` only that."""
    operators = {}
    for entry in names.split():
        name, _, function = entry.lstrip("+!").partition(":")
        function = function or name.lower()
        if not entry.startswith("!"):
            operators[name] = Operator(function, f"tensor self, {parameters}, tensor out")
        if entry.startswith(("+", "!")):
            operators[f"Inplace{name}"] = Operator(function, f"tensor self, {parameters}")
    return operators


def _attention(more_tensors: str = "", more_modes: str = "") -> Operator:
    """Each version has the parameters of the one before, and more at the end of the tensors and of the modes."""
    parameters = f"""tensor query, tensors key, tensors value, tensor pse_shift, tensor mask,
        ints query_lengths, ints kv_lengths, tensor dequant_scale1, tensor quant_scale1, tensor dequant_scale2,
        tensor quant_scale2, tensor quant_offset2, tensor antiquant_scale, tensor antiquant_offset,
        tensor block_table, tensor query_padding_size, tensor kv_padding_size, tensor key_antiquant_scale,
        tensor key_antiquant_offset, tensor value_antiquant_scale, tensor value_antiquant_offset,
        tensor key_shared_prefix, tensor value_shared_prefix, ints shared_prefix_length, tensor query_rope,
        tensor key_rope, tensor key_rope_antiquant_scale, {more_tensors},
        i64 heads, f64 scale, i64 pre_tokens, i64 next_tokens, str layout, i64 kv_heads, i64 sparse_mode,
        i64 _inner_precise, i64 block_size, i64 antiquant_mode, bool return_softmax_lse,
        i64 key_antiquant_mode, i64 value_antiquant_mode, {more_modes}, tensor out, tensor _softmax_lse"""
    return Operator("attention", parameters)


_V4_TENSORS, _V4_MODES = "tensor dequant_scale_query, tensor learnable_sink", "i64 query_quant_mode"
_UPDATABLE = {
    "FusedInferAttentionScoreV3": _attention(),
    "FusedInferAttentionScoreV4": _attention(_V4_TENSORS, _V4_MODES),
    "FusedInferAttentionScoreV5": _attention(
        f"{_V4_TENSORS}, tensor query_start, tensor kv_start", f"{_V4_MODES}, i64 pse_type"
    ),
}

_FLASH_MASKS = "tensor pse=, tensor dropout_mask=, tensor padding_mask=, tensor mask="
_FLASH_MODES = """f64 scale=, f64 keep=, i64 pre_tokens=, i64 next_tokens=, i64 _heads, str layout=,
    i64 _inner_precise, i64 sparse_mode="""
_FLASH_OUTPUTS = "tensor out_max, tensor out_sum, tensor _softmax, tensor out"
_FLASH = {
    "FlashAttentionScore": Operator(
        "flash_attention",
        f"tensor q, tensor k, tensor v, {_FLASH_MASKS}, ints prefix=, {_FLASH_MODES}, {_FLASH_OUTPUTS}",
    ),
    "FlashAttentionScoreV4": Operator(
        "flash_attention",
        f"""tensor q, tensor k, tensor v, {_FLASH_MASKS}, tensor query_rope=, tensor key_rope=, tensor query_scale=,
        tensor key_scale=, tensor value_scale=, tensor sink=, ints prefix=, ints query_lengths=, ints kv_lengths=,
        ints query_start=, ints kv_start=, {_FLASH_MODES}, i64 _out_dtype, i64 _pse_type, str _softmax_layout,
        i64 _seed, i64 _offset, {_FLASH_OUTPUTS}""",
    ),
    "FlashAttentionScoreGrad": Operator(
        "flash_attention_backward",
        f"""tensor q, tensor k, tensor v, tensor grad, {_FLASH_MASKS}, tensor _max, tensor _sum, tensor _softmax,
        tensor _result, ints prefix=, {_FLASH_MODES}, tensor out_q, tensor out_k, tensor out_v, tensor _pse_grad""",
    ),
}

_COUNTERS, _COUNTERS_IN_GRAPH = "i64 seed, i64 offset", "tensor seed, tensor offset, i64 ahead"
_RANDOM = {
    **_family("!Normal", f"f32 mean, f32 std, {_COUNTERS}"),
    **_family("!NormalTensor:normal", f"f32 mean, f32 std, {_COUNTERS_IN_GRAPH}"),
    **_family("!Uniform", f"f64 low, f64 high, {_COUNTERS}"),
    **_family("!UniformTensor:uniform", f"f64 low, f64 high, {_COUNTERS_IN_GRAPH}"),
    **_family("!Random", f"i64 low, i64 high, {_COUNTERS}"),
    **_family("!Bernoulli", f"scalar chance, {_COUNTERS}"),
    **_family("!BernoulliTensor:bernoulli", f"tensor chances, {_COUNTERS}"),
    **_family("Multinomial", f"i64 count, bool replacement, {_COUNTERS}"),
    **_family("DropoutDoMask:apply_dropout_mask", "tensor mask, f64 chance"),
    "Randperm": Operator("randperm", f"i64 count, {_COUNTERS}, tensor out"),
    "DropoutGenMaskV2": Operator("dropout_mask", f"ints _shape, f64 chance, {_COUNTERS}, i32 _dtype, tensor out"),
    "DropoutGenMaskV2Tensor": Operator(
        "dropout_mask", f"ints _shape, f64 chance, {_COUNTERS_IN_GRAPH}, i32 _dtype, tensor out"
    ),
}

_CREATION = {
    **_family("!Zero:zeros_like !One:ones_like"),
    **_family("!FillScalar:fill", "scalar value"),
    **_family("!FillTensor:fill", "tensor value"),
    **_family("Cast:copy", "i32 _dtype"),
    **_family("+Tril +Triu", "i64 diagonal"),
    "InplaceCopy": Operator("copy", "tensor out, tensor source"),
    "ForeachCopy": Operator("copies", "tensors sources, tensors out"),
    "Arange": Operator("arange", "scalar start, scalar _end, scalar step, tensor out"),
    "Linspace": Operator("linspace", "scalar start, scalar end, i64 steps, tensor out"),
    "Eye": Operator("eye", "i64 rows, i64 columns, tensor out"),
}

_ELEMENTWISE = {
    **_family("""Abs Neg Sign Silu Gelu BitwiseNot:bitwise_not Trunc Round +Ceil +Floor +Exp +Expm1 +Log +Log2 +Log1p
        +Sqrt +Rsqrt +Reciprocal +Sin +Cos +Tanh +Erf +Sigmoid +Relu"""),
    **_family("+Add +Sub Rsub", "tensor other, scalar alpha="),
    **_family("+Adds:add +Subs:sub Rsubs:rsub", "scalar other, scalar alpha="),
    **_family(
        """+Mul +Div Maximum Minimum +FloorDivide:floor_divide +RemainderTensorTensor:remainder +PowTensorTensor:pow
        +BitwiseAndTensor:bitwise_and BitwiseOrTensor:bitwise_or +BitwiseXorTensor:bitwise_xor""",
        "tensor other",
    ),
    **_family(
        """+Muls:mul +Divs:div +FloorDivides:floor_divide +RemainderTensorScalar:remainder +PowTensorScalar:pow
        +BitwiseAndScalar:bitwise_and BitwiseOrScalar:bitwise_or +BitwiseXorScalar:bitwise_xor
        ClampMin:clamp_min +ClampMax:clamp_max +LeakyRelu:leaky_relu""",
        "scalar other",
    ),
    **_family("+DivMod:divide_and_round", "tensor other, i32 mode"),
    **_family("+DivMods:divide_and_round", "scalar other, i32 mode"),
    **_family("+Addcmul +Addcdiv", "tensor first, tensor second, scalar value="),
    **_family("+Lerp", "tensor end, tensor weight"),
    **_family("+Lerps:lerp", "tensor end, scalar weight"),
    **_family("Clamp", "scalar low, scalar high"),
    **_family("+NanToNum:nan_to_num", "f32 nan, f32 high, f32 low"),
    **_family("GeluV2:gelu", "i64 approximate"),
    **_family("SWhere:where", "tensor if_true, tensor if_false"),
    "PowScalarTensor": Operator("pow", "scalar base, tensor exponent, tensor out"),
}

_COMPARISON = {
    **_family("IsFinite IsPosInf IsNegInf +LogicalNot:logical_not"),
    **_family("Equal:all_equal +LogicalAnd:logical_and +LogicalOr:logical_or LogicalXor:logical_xor", "tensor other"),
    **_family(" ".join(f"{each}Tensor:{each.lower()}" for each in "Eq Ne Lt Le Gt Ge".split()), "tensor other"),
    **_family(" ".join(f"{each}Scalar:{each.lower()}" for each in "Eq Ne Lt Le Gt Ge".split()), "scalar other"),
    **_family("IsClose", "tensor other, f64 rtol, f64 atol, bool equal_nan"),
}

_WITH_INDICES = "tensor out_values, tensor out_indices"
_REDUCTION = {
    **_family("Max Min"),
    **_family("Amax Amin All:all_of Any:any_of LogSumExp", "ints dims, bool keepdim"),
    **_family("ArgMax ArgMin", "i64 dim, bool keepdim"),
    **_family("ReduceSum:sum_as Mean:mean_as", "ints dims, bool keepdim, i32 _dtype"),
    **_family("Prod:product_as", "i32 _dtype"),
    **_family("ProdDim:product_as", "i64 dim, bool _keepdim, i32 _dtype"),
    **_family("Cumsum:cumsum_as", "i64 dim, i32 _dtype"),
    **_family("Std VarCorrection:var", "ints dims, i64 correction=, bool keepdim="),
    **_family("Norm:vector_norm", "scalar order, ints dims, bool _keepdim"),
    **_family("LinalgVectorNorm:vector_norm", "scalar order, ints dims, bool _keepdim, i32 _dtype"),
    "MaxDim": Operator("max", f"tensor self, i64 dim, bool keepdim, {_WITH_INDICES}"),
    "MinDim": Operator("min", f"tensor self, i64 dim, bool keepdim, {_WITH_INDICES}"),
    "Sort": Operator("sort", f"tensor self, bool stable=, i64 dim=, bool descending=, {_WITH_INDICES}"),
    "Topk": Operator("topk", f"tensor self, i64 count, i64 dim, bool largest, bool sorted, {_WITH_INDICES}"),
}

_PRODUCT = "tensor self, tensor other, tensor out, i8 _cube_math"
_SUM_AND_PRODUCT = "tensor self, tensor first, tensor second, scalar beta=, scalar alpha="
_CONVOLUTION = "ints stride, ints padding, ints dilation, bool transposed, ints output_padding, i64 groups"
_MATMUL = {
    **{name: Operator("matmul", _PRODUCT) for name in ("Matmul", "Mm", "Mv", "BatchMatMul")},
    **_family("Dot", "tensor other"),
    "Addmm": Operator("addmm", f"{_SUM_AND_PRODUCT}, tensor out, i8 _cube_math"),
    "Baddbmm": Operator("baddbmm", f"{_SUM_AND_PRODUCT}, tensor out, i8 _cube_math"),
    "Convolution": Operator(
        "convolution", f"tensor self, tensor weight, tensor bias, {_CONVOLUTION}, tensor out, i8 _cube_math"
    ),
}

_INDEXING = {
    **_family("Embedding", "tensor indices"),
    **_family("Gather IndexSelect:index_select", "i64 dim, tensor index"),
    **_family("+IndexCopy:index_copy", "i64 dim, tensor index, tensor source"),
    **_family("IndexAdd:index_add", "i64 dim, tensor index, tensor source, scalar alpha="),
    **_family("+Scatter", "i64 dim, tensor index, tensor source, i64 reduction"),
    **_family("+ScatterValue:scatter", "i64 dim, tensor index, scalar value, i64 reduction"),
    **_family("ScatterAdd:scatter_add", "i64 dim, tensor index, tensor source"),
    **_family("!MaskedFillScalar:masked_fill", "tensor mask, scalar value"),
    **_family("!MaskedFillTensor:masked_fill", "tensor mask, tensor value"),
    **_family("Index", "tensors indices"),
    **_family("Flip Repeat", "ints dims"),
    **_family("Roll", "ints shifts, ints dims"),
    **_family("RepeatInterleaveIntWithDim:repeat_interleave", "i64 repeats, i64 dim, i64 _size"),
    **_family("ConstantPadNd:constant_pad_nd", "ints padding, scalar value"),
    "IndexPutImpl": Operator("index_put", "tensor self, tensors indices, tensor values, bool accumulate, bool _unsafe"),
    "Cat": Operator("cat", "tensors parts, i64 dim, tensor out"),
    "Stack": Operator("stack", "tensors parts, i64 dim, tensor out"),
}
_SIZED_BY_DATA = {
    **_family("Nonzero NonzeroV2:nonzero_by_dimension"),
    **_family("MaskedSelect:masked_select", "tensor mask"),
}

_WITH_MOMENTS = "tensor out, tensor out_mean, tensor out_rstd"
_NORMALISATION = {
    **_family("Softmax:softmax_as LogSoftmax:log_softmax_as", "i64 dim"),
    "LayerNorm": Operator(
        "native_layer_norm", f"tensor self, ints shape, tensor weight, tensor bias, f64 eps, {_WITH_MOMENTS}"
    ),
    "GroupNorm": Operator(
        "group_norm",
        f"tensor self, tensor weight, tensor bias, i64 n, i64 c, i64 area, i64 groups, f64 eps, {_WITH_MOMENTS}",
    ),
    "BatchNorm": Operator(
        "batch_norm",
        f"""tensor self, tensor weight, tensor bias, tensor updated_mean, tensor updated_variance, bool training,
        f64 momentum, f64 eps, {_WITH_MOMENTS}""",
    ),
    "RmsNorm": Operator("rms_norm", "tensor self, tensor weight, f64 eps, tensor out, tensor out_rstd"),
}

_NLL = "tensor target, tensor weight, i64 reduction, i64 ignored"
_TRAINING = {
    **_family("MseLoss:mse_loss", "tensor target, i64 reduction"),
    **_family("MseLossBackward:mse_loss_backward", "tensor input, tensor target, i64 reduction"),
    **_family("NLLLossBackward:nll_loss_backward", f"tensor input, {_NLL}, tensor total_weight"),
    **_family(
        """TanhBackward:tanh_backward SigmoidBackward:sigmoid_backward SiluBackward:silu_backward
        GeluBackward:gelu_backward""",
        "tensor forward",
    ),
    **_family("ThresholdBackward:threshold_backward", "tensor input, scalar threshold"),
    **_family("SoftmaxBackward:softmax_backward LogSoftmaxBackward:log_softmax_backward", "tensor result, i64 dim"),
    **_family("EmbeddingDenseBackward:embedding_dense_backward", "tensor indices, i64 rows, i64 padding, bool scaled"),
    "NLLLoss": Operator("nll_loss_forward", f"tensor self, {_NLL}, tensor out, tensor out_total_weight"),
    "LayerNormBackward": Operator(
        "layer_norm_backward",
        """tensor grad, tensor input, ints shape, tensor mean, tensor rstd, tensor weight, tensor bias,
        ints _wanted, tensor out_input, tensor out_weight, tensor out_bias""",
    ),
}

_ON_LISTS = {
    f"Foreach{name}": Operator(f"_foreach_{function}", f"tensors self, {parameters}, tensors out")
    for name, (function, parameters) in {
        "AddListV2": ("add", "tensors other, scalar alpha="),
        "AddScalarV2": ("add", "scalar other"),
        "MulScalarV2": ("mul", "scalar other"),
        "DivScalarV2": ("div", "scalar other"),
        "LerpScalar": ("lerp", "tensors end, scalar weight"),
        "AddcmulScalarV2": ("addcmul", "tensors first, tensors second, scalar value"),
        "AddcdivScalarV2": ("addcdiv", "tensors first, tensors second, scalar value"),
    }.items()
}
"""Those that optimisers use, and that torch_npu will not do one tensor at a time."""

_AREAS = (_CREATION, _RANDOM, _ELEMENTWISE, _COMPARISON, _REDUCTION, _MATMUL, _INDEXING, _NORMALISATION, _TRAINING)
OPERATORS = {
    f"aclnn{name}": operator
    for area in (*_AREAS, _ON_LISTS, _SIZED_BY_DATA, _FLASH, _UPDATABLE)
    for name, operator in area.items()
}
"""An operator travels as its index here."""
UPDATABLE_OPERATORS = frozenset(f"aclnn{name}" for name in _UPDATABLE)
SIZED_BY_DATA = frozenset(f"aclnn{name}" for name in _SIZED_BY_DATA)
"""Their `out` has room for any result, and the caller then asks for the shape."""
