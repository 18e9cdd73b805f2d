"""Every function that the stand-in libraries export. Both the C shim and the server are built from this.

torch_npu switches features on when it finds a symbol, so this list is also the emulated CANN's profile.
A parameter is `kind name`, or `out kind` for a result. The server never sees one whose name starts with `_`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

WORD_TYPES = {
    "bool": "bool",
    "i8": "int8_t",
    "i32": "int32_t",
    "u32": "uint32_t",
    "i64": "int64_t",
    "u64": "uint64_t",
}
REAL_TYPES = {"f32": "float", "f64": "double"}
HANDLE_KINDS = ("stream", "event", "graph", "group", "comm", "executor", "pages")
DESCRIPTOR_KINDS = ("tensor", "tensors", "scalar", "ints")
"""Built and kept by the shim, and sent whole with the call that uses them."""


class Answer(Enum):
    STATUS = "status"
    """The server carries the call out, and gives an error code or 0."""
    TEXT = "text"
    """The server gives a string."""
    ACCEPTED = "accepted"
    """The call tunes or describes something that the model does not have. The shim returns 0."""
    REFUSED = "refused"
    """Exported because torch_npu binds it when it loads. Calling it fails, with its name."""


@dataclass(frozen=True)
class Parameter:
    kind: str
    name: str
    is_result: bool = False


@dataclass(frozen=True)
class Signature:
    name: str
    parameters: tuple[Parameter, ...] = ()
    answer: Answer = Answer.STATUS


def _signature(name: str, parameters: str, answer: Answer = Answer.STATUS) -> Signature:
    pairs = [each.split() for each in parameters.split(",") if each.strip()]
    parsed = (
        Parameter(second, f"result{index}", is_result=True) if first == "out" else Parameter(first, second)
        for index, (first, second) in enumerate(pairs)
    )
    return Signature(name, tuple(parsed), answer)


_COPY = "u64 target, u64 capacity, u64 source, u64 size, i32 direction"
_FILL = "u64 target, u64 capacity, i32 value, u64 size"
_ON_COMM = "comm member, stream stream"

CALLS = {
    # Start-up and devices
    "aclInit": "str config_path",
    "aclsysGetCANNVersion": "i32 package, out bytes",
    "aclsysGetVersionStr": "str _package, out bytes",
    "aclrtGetDeviceCount": "out u32",
    "aclrtSetDevice": "i32 device",
    "aclrtGetDevice": "out i32",
    "aclrtResetDevice": "i32 device",
    "aclrtGetCurrentContext": "out u64",
    "aclrtSetCurrentContext": "u64 context",
    "aclrtGetPrimaryCtxState": "i32 device, u64 _flags, out i32",
    "aclGetDeviceCapability": "u32 device, i32 what, out i64",
    "aclrtGetDeviceResLimit": "i32 _device, i32 what, out u32",
    "aclrtGetResInCurrentThread": "i32 what, out u32",
    "aclrtDeviceCanAccessPeer": "out i32, i32 device, i32 peer",
    "aclrtGetSysParamOpt": "i32 option, out i64",
    "aclrtSetSysParamOpt": "i32 option, i64 value",
    "aclrtCtxSetSysParamOpt": "i32 option, i64 value",
    "aclrtSynchronizeDevice": "",
    "aclrtSynchronizeDeviceWithTimeout": "i32 _milliseconds",
    # Streams and events
    "aclrtCreateStream": "out stream",
    "aclrtCreateStreamWithConfig": "out stream, u32 _priority, u32 _flags",
    "aclrtDestroyStream": "stream stream",
    "aclrtDestroyStreamForce": "stream stream",
    "aclrtGetStreamAvailableNum": "out u32",
    "aclrtStreamQuery": "stream stream, out i32",
    "aclrtSynchronizeStream": "stream stream",
    "aclrtSynchronizeStreamWithTimeout": "stream stream, i32 _milliseconds",
    "aclrtCreateEventWithFlag": "out event, u32 flags",
    "aclrtCreateEventExWithFlag": "out event, u32 flags",
    "aclrtDestroyEvent": "event event",
    "aclrtRecordEvent": "event event, stream stream",
    "aclrtResetEvent": "event event, stream stream",
    "aclrtStreamWaitEvent": "stream stream, event event",
    "aclrtQueryEventStatus": "event event, out i32",
    "aclrtSynchronizeEvent": "event event",
    "aclrtEventElapsedTime": "out f32, event start, event end",
    "aclrtValueWait": "u64 address, u64 value, u32 comparison, stream stream",
    "aclrtValueWrite": "u64 address, u64 value, u32 _flags, stream stream",
    # Memory
    "aclrtGetMemInfo": "i32 _kind, out u64, out u64",
    "aclrtMalloc": "out u64, u64 size, i32 _policy",
    "aclrtMallocAlign32": "out u64, u64 size, i32 _policy",
    "aclrtMallocHost": "out u64, u64 size",
    "aclrtFree": "u64 address",
    "aclrtFreeHost": "u64 address",
    "aclrtPointerGetAttributes": "u64 address, out bytes",
    "aclrtReserveMemAddress": "out u64, u64 size, u64 _alignment, u64 _wanted, u64 _flags",
    "aclrtReleaseMemAddress": "u64 address",
    "aclrtMallocPhysical": "out pages, u64 size, u64 properties, u64 _flags",
    "aclrtFreePhysical": "pages pages",
    "aclrtMapMem": "u64 address, u64 size, u64 _offset, pages pages, u64 _flags",
    "aclrtUnmapMem": "u64 address",
    "aclrtMemcpy": _COPY,
    "aclrtMemcpyAsync": f"{_COPY}, stream stream",
    "aclrtMemset": _FILL,
    "aclrtMemsetAsync": f"{_FILL}, stream stream",
    # Graphs
    "aclmdlRICaptureBegin": "stream stream, i32 mode",
    "aclmdlRICaptureGetInfo": "stream stream, out i32, out graph",
    "aclmdlRICaptureEnd": "stream stream, out graph",
    "aclmdlRICaptureThreadExchangeMode": "u64 mode_address",
    "aclmdlRIExecuteAsync": "graph graph, stream stream",
    "aclmdlRIDestroy": "graph graph",
    "aclmdlRICaptureTaskGrpBegin": "stream stream",
    "aclmdlRICaptureTaskGrpEnd": "stream stream, out group",
    "aclmdlRICaptureTaskUpdateBegin": "stream stream, group group",
    "aclmdlRICaptureTaskUpdateEnd": "stream stream",
    # Operators
    "aclDestroyAclOpExecutor": "executor executor",
    "aclopCompileAndExecute": "str operator",
    "aclopCompileAndExecuteV2": "str operator",
    # Collectives
    "HcclGetRootInfo": "out bytes",
    "HcclCommInitRootInfo": "u32 size, str root, u32 rank, out comm",
    "HcclCommInitRootInfoConfig": "u32 size, str root, u32 rank, u64 _config, out comm",
    "HcclGetCommAsyncError": "comm member, out i32",
    "HcclCommDestroy": "comm member",
    "HcclAllReduce": f"u64 source, u64 target, u64 count, i32 dtype, i32 reduction, {_ON_COMM}",
    "HcclAllGather": f"u64 source, u64 target, u64 count, i32 dtype, {_ON_COMM}",
    "HcclBroadcast": f"u64 buffer, u64 count, i32 dtype, u32 root, {_ON_COMM}",
    "HcclSend": f"u64 buffer, u64 count, i32 dtype, u32 peer, {_ON_COMM}",
    "HcclRecv": f"u64 buffer, u64 count, i32 dtype, u32 peer, {_ON_COMM}",
}


@dataclass(frozen=True)
class Operator:
    """An aclnn operator. Its parameters are named as `function` names them; `out` is where the result goes."""

    function: str
    """An aten operator, or a key of the server's own operators."""
    parameters: str
    """With no `out`, the result goes to `self`."""


def _arithmetic(name: str, alpha: str = "") -> dict[str, Operator]:
    """The four forms of a binary operator: with a tensor or a scalar, in place or not."""
    return {
        f"aclnn{place}{name}{suffix}": Operator(name.lower(), f"tensor self, {other} other{alpha}{out}")
        for place, out in (("", ", tensor out"), ("Inplace", ""))
        for suffix, other in (("", "tensor"), ("s", "scalar"))
    }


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
UPDATABLE_OPERATORS = {
    "aclnnFusedInferAttentionScoreV3": _attention(),
    "aclnnFusedInferAttentionScoreV4": _attention(_V4_TENSORS, _V4_MODES),
    "aclnnFusedInferAttentionScoreV5": _attention(
        f"{_V4_TENSORS}, tensor query_start, tensor kv_start", f"{_V4_MODES}, i64 pse_type"
    ),
}
_COUNTERS, _COUNTERS_IN_GRAPH = "i64 seed, i64 offset", "tensor seed, tensor offset, i64 ahead"
OPERATORS = {
    **_arithmetic("Add", ", scalar alpha"),
    **_arithmetic("Sub", ", scalar alpha"),
    **_arithmetic("Mul"),
    **_arithmetic("Div"),
    "aclnnAbs": Operator("abs", "tensor self, tensor out"),
    "aclnnNeg": Operator("neg", "tensor self, tensor out"),
    "aclnnMax": Operator("max", "tensor self, tensor out"),
    "aclnnReduceSum": Operator("sum_as", "tensor self, ints dim, bool keepdim, i32 dtype, tensor out"),
    "aclnnMatmul": Operator("matmul", "tensor self, tensor other, tensor out, i8 _cube_math"),
    "aclnnMm": Operator("mm", "tensor self, tensor mat2, tensor out, i8 _cube_math"),
    "aclnnCast": Operator("clone", "tensor self, i32 _dtype, tensor out"),
    "aclnnInplaceCopy": Operator("clone", "tensor out, tensor self"),
    "aclnnForeachCopy": Operator("copies", "tensors sources, tensors out"),
    "aclnnInplaceZero": Operator("zeros_like", "tensor self"),
    "aclnnInplaceOne": Operator("ones_like", "tensor self"),
    "aclnnInplaceFillScalar": Operator("fill", "tensor self, scalar value"),
    "aclnnInplaceNormal": Operator("normal", f"tensor self, f32 mean, f32 std, {_COUNTERS}"),
    "aclnnInplaceNormalTensor": Operator("normal", f"tensor self, f32 mean, f32 std, {_COUNTERS_IN_GRAPH}"),
    "aclnnInplaceUniform": Operator("uniform", f"tensor self, f64 low, f64 high, {_COUNTERS}"),
    "aclnnInplaceUniformTensor": Operator("uniform", f"tensor self, f64 low, f64 high, {_COUNTERS_IN_GRAPH}"),
    **UPDATABLE_OPERATORS,
}
PREPARE, PREPARE_FOR_CAPTURE = "GetWorkspaceSize", "GetMaxWorkspaceSize"

VALUE_WAIT_CALLS = ("aclrtValueWait", "aclrtValueWrite")

_ACCEPTED = """
    aclAppLog aclFinalize aclSetCompileopt aclrtDeviceEnablePeerAccess aclrtSetDeviceSatMode
    aclrtSetOpExecuteTimeOut aclrtSetOpWaitTimeout aclrtSetStreamAttribute aclrtSetStreamFailureMode
    HcclSetConfig MsprofRegisterCallback

    aclCreateDataBuffer aclCreateTensorDesc aclDestroyDataBuffer aclDestroyTensorDesc aclSetTensorDescName
    aclSetTensorFormat aclSetTensorPlaceMent aclSetTensorShape aclopCreateAttr aclopDestroyAttr
    aclopSetAttrBool aclopSetAttrDataType aclopSetAttrFloat aclopSetAttrInt aclopSetAttrListBool
    aclopSetAttrListFloat aclopSetAttrListInt aclopSetAttrListListInt aclopSetAttrString
    aclGetTensorDescDimV2 aclGetTensorDescFormat aclGetTensorDescNumDims aclGetTensorDescType
"""
# The second group only describes a legacy operator. The refusal comes when it is run, and can name it.

_REFUSED = """
    MsprofGetHashId MsprofReportAdditionalInfo MsprofReportApi MsprofReportCompactInfo MsprofSysCycleTime
    aclmdlFinalizeDump aclmdlInitDump aclmdlSetDump aclrtBinaryGetFunction aclrtBinaryLoadFromData
    aclrtDeviceGetBareTgid aclrtGetFunctionAddr aclrtMemExportToShareableHandle
    aclrtMemImportFromShareableHandle aclrtMemSetPidToShareableHandle aclrtProcessReport
    rtDevBinaryRegister rtFunctionRegister rtGetC2cCtrlAddr rtKernelLaunch
"""


def _all_signatures() -> Iterator[Signature]:
    yield _signature("aclrtGetSocName", "", Answer.TEXT)
    for name, parameters in CALLS.items():
        yield _signature(name, parameters)
    for name, operator in OPERATORS.items():
        for stage in (PREPARE, PREPARE_FOR_CAPTURE) if name in UPDATABLE_OPERATORS else (PREPARE,):
            yield _signature(name + stage, f"{operator.parameters}, out u64, out executor")
        yield _signature(name, "u64 _workspace, u64 _workspace_size, executor executor, stream stream")
    for names, answer in ((_ACCEPTED, Answer.ACCEPTED), (_REFUSED, Answer.REFUSED)):
        for name in names.split():
            yield Signature(name, answer=answer)


SIGNATURES = tuple(_all_signatures())
"""A call travels as its index here."""
