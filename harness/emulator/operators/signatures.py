"""The functions around operators that the stand-in libraries export: checks, the legacy interface and the profiler."""

from ..parameters import signatures_of

_CALLS = {
    "npu_cts_check_operator": "u64 operator, arguments arguments, out u64",
    "npu_cts_result_shape": "tensor out, out bytes, out u64",
    "aclopCompileAndExecute": "str operator",
    "aclopCompileAndExecuteV2": "str operator",
}

# These only describe a legacy operator. The refusal comes when it is run, and can name it.
_ACCEPTED = """
    aclCreateDataBuffer aclCreateTensorDesc aclDestroyDataBuffer aclDestroyTensorDesc aclSetTensorDescName
    aclSetTensorFormat aclSetTensorPlaceMent aclSetTensorShape aclopCreateAttr aclopDestroyAttr
    aclopSetAttrBool aclopSetAttrDataType aclopSetAttrFloat aclopSetAttrInt aclopSetAttrListBool
    aclopSetAttrListFloat aclopSetAttrListInt aclopSetAttrListListInt aclopSetAttrString
    aclGetTensorDescDimV2 aclGetTensorDescFormat aclGetTensorDescNumDims aclGetTensorDescType
    aclSetCompileopt MsprofRegisterCallback
"""

_REFUSED = """
    MsprofGetHashId MsprofReportAdditionalInfo MsprofReportApi MsprofReportCompactInfo MsprofSysCycleTime
"""

OPERATOR_SIGNATURES = tuple(signatures_of(_CALLS, _ACCEPTED, _REFUSED))
