"""Every function that the stand-in libraries export, but the operators. The C shim and the server are built from it.

torch_npu switches features on when it finds a symbol, so this list is also the emulated CANN's profile.
A parameter is `kind name`, or `out kind` for a result. The server never sees one whose name starts with `_`.
"""

import functools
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
HANDLE_KINDS = ("stream", "event", "graph", "group", "comm", "pages")
DESCRIPTOR_KINDS = ("tensor", "tensors", "scalar", "ints", "arguments")
"""Built and kept by the shim, and sent whole with the call that uses them."""
IMPLICIT_KINDS = ("line", "in_python")
"""Not in the C function. The shim adds the line of Python that is calling, or whether the thread is Python's."""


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


@functools.cache
def parameters_of(text: str) -> tuple[Parameter, ...]:
    pairs = [each.split() for each in text.split(",") if each.strip()]
    return tuple(
        Parameter(second, f"result{index}", is_result=True) if first == "out" else Parameter(first, second)
        for index, (first, second) in enumerate(pairs)
    )


_COPY = "u64 target, u64 capacity, u64 source, u64 size, i32 direction, line line"
_FILL = "u64 target, u64 capacity, i32 value, u64 size, line line"
_ON_COMM = "comm member, stream stream, line line"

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
    "aclrtQueryEventStatus": "event event, out i32, in_python in_python",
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
    "aclmdlRIExecuteAsync": "graph graph, stream stream, line line",
    "aclmdlRIDestroy": "graph graph",
    "aclmdlRICaptureTaskGrpBegin": "stream stream",
    "aclmdlRICaptureTaskGrpEnd": "stream stream, out group",
    "aclmdlRICaptureTaskUpdateBegin": "stream stream, group group",
    "aclmdlRICaptureTaskUpdateEnd": "stream stream, line line",
    # Operators
    "npu_cts_check_operator": "u64 operator, arguments arguments",
    "npu_cts_result_shape": "tensor out, out bytes, out u64",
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
    "HcclReduce": f"u64 source, u64 target, u64 count, i32 dtype, i32 reduction, u32 root, {_ON_COMM}",
    "HcclReduceScatter": f"u64 source, u64 target, u64 count, i32 dtype, i32 reduction, {_ON_COMM}",
    "HcclScatter": f"u64 source, u64 target, u64 count, i32 dtype, u32 root, {_ON_COMM}",
    "HcclAlltoAll": f"u64 source, u64 count, i32 dtype, u64 target, u64 _count, i32 _dtype, {_ON_COMM}",
    "HcclAlltoAllV": f"""u64 source, u64 source_counts, u64 source_offsets, i32 dtype,
        u64 target, u64 target_counts, u64 target_offsets, i32 _dtype, {_ON_COMM}""",
    "HcclBatchSendRecv": f"u64 items, u32 count, {_ON_COMM}",
    "HcclBroadcast": f"u64 buffer, u64 count, i32 dtype, u32 root, {_ON_COMM}",
    "HcclSend": f"u64 buffer, u64 count, i32 dtype, u32 peer, {_ON_COMM}",
    "HcclRecv": f"u64 buffer, u64 count, i32 dtype, u32 peer, {_ON_COMM}",
}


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
    yield Signature("aclrtGetSocName", answer=Answer.TEXT)
    for name, parameters in CALLS.items():
        yield Signature(name, parameters_of(parameters))
    for names, answer in ((_ACCEPTED, Answer.ACCEPTED), (_REFUSED, Answer.REFUSED)):
        for name in names.split():
            yield Signature(name, answer=answer)


SIGNATURES = tuple(_all_signatures())
"""A call travels as its index here."""
