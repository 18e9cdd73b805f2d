"""Generates the C source of the shim from the tables of signatures and operators."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_cts.reference.device.checker.origins import LIBRARY_PATHS
from npu_cts.reference.device.config import MachineConfig

from ..dtypes import ACL_DTYPES
from ..operators.table import OPERATORS, UPDATABLE_OPERATORS
from ..parameters import (
    DESCRIPTOR_KINDS,
    IMPLICIT_KINDS,
    REAL_TYPES,
    WORD_TYPES,
    Answer,
    Parameter,
    Signature,
    parameters_of,
)
from ..signatures import SIGNATURES, VALUE_WAIT_CALLS

_C_FILES = ("shim.c", "shim_lines.c", "shim_operators.c")
_STAGES = ("GetWorkspaceSize", "GetMaxWorkspaceSize")


def source(config: MachineConfig) -> str:
    absent = () if config.has_value_waits else VALUE_WAIT_CALLS
    sizes = "".join(f"case {code}: return {size}; " for code, (_, size) in ACL_DTYPES.items())
    in_a_library = " || ".join(f'strstr(path, "{each}")' for each in LIBRARY_PATHS)
    return "\n".join(
        [
            *(Path(__file__).with_name(each).read_text() for each in _C_FILES),
            f"static size_t scalar_bytes(int32_t dtype) {{ switch (dtype) {{ {sizes}default: return 0; }} }}",
            f"static bool is_library(const char *path) {{ return {in_a_library}; }}",
            *(_function(index, each) for index, each in enumerate(SIGNATURES) if each.name not in absent),
            *(function for index, name in enumerate(OPERATORS) for function in _operator_functions(index, name)),
        ]
    )


def _function(index: int, signature: Signature) -> str:
    name = signature.name
    if signature.answer is Answer.ACCEPTED:
        return f"intptr_t {name}(void) {{ return 0; }}"
    declarations, puts = _declared_and_put(signature.parameters, "&request")
    head, body = f"{name}({declarations or 'void'})", f"struct buffer request = new_request({index}); {puts}"
    if signature.answer is Answer.TEXT:
        result = f'call("{name}", &request) ? NULL : strcpy(text, last_text)'
        return f"const char *{head} {{ static char text[TEXT_BYTES]; {body}return {result}; }}"
    return f'int {head} {{ {body}return call("{name}", &request); }}'


def _operator_functions(index: int, name: str) -> Iterator[str]:
    """Only an updatable operator asks the server about its arguments, as cases look at what it refuses."""
    updatable = name in UPDATABLE_OPERATORS
    declarations, puts = _declared_and_put(parameters_of(OPERATORS[name].parameters), "&arguments->content")
    for stage in _STAGES[: 1 + updatable]:
        yield (
            f"int {name}{stage}({declarations}, uint64_t *size, struct descriptor **executor) {{ "
            f"struct descriptor *arguments = new_descriptor(0); {puts}"
            f"return prepare({index}, {int(updatable)}, arguments, size, executor); }}"
        )
    yield (
        f"int {name}(void *workspace, uint64_t size, struct descriptor *executor, void *stream) "
        f'{{ return launch("{name}", workspace, size, executor, stream); }}'
    )


def _declared_and_put(parameters: Sequence[Parameter], buffer: str) -> tuple[str, str]:
    declarations, puts = [], []
    for position, parameter in enumerate(parameters):
        if parameter.kind in IMPLICIT_KINDS:
            puts.append(f"put_{parameter.kind}({buffer}); ")
        else:
            c_type, put = _marshalling(parameter)
            declarations.append(f"{c_type} p{position}")
            puts.append(f"{put}({buffer}, p{position}); ")
    return ", ".join(declarations), "".join(puts)


def _marshalling(parameter: Parameter) -> tuple[str, str]:
    """The parameter's C type, and the function that adds it to a request."""
    if parameter.is_result:
        return "uintptr_t", "put_word"
    if parameter.kind in REAL_TYPES:
        return REAL_TYPES[parameter.kind], "put_real"
    if parameter.kind in DESCRIPTOR_KINDS:
        return "const struct descriptor *", "put_descriptor"
    if parameter.kind == "str":
        return "const char *", "put_string"
    return WORD_TYPES.get(parameter.kind, "uintptr_t"), "put_word"
