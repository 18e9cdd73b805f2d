"""CANN's and HCCL's numbers for element types, by torch's names for them."""

ACL_DTYPES = {
    0: ("float32", 4),
    1: ("float16", 2),
    2: ("int8", 1),
    3: ("int32", 4),
    4: ("uint8", 1),
    6: ("int16", 2),
    9: ("int64", 8),
    11: ("float64", 8),
    12: ("bool", 1),
    27: ("bfloat16", 2),
}
"""Name and size in bytes."""

HCCL_DTYPES = {
    0: "int8",
    1: "int16",
    2: "int32",
    3: "float16",
    4: "float32",
    5: "int64",
    7: "uint8",
    10: "float64",
    11: "bfloat16",
}
