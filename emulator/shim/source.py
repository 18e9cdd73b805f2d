"""Generates the C source of the shim from the tables of signatures and operators."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from npu_cts.support.frames import LIBRARY_PATHS

from ..device.config import MachineConfig
from ..operators.missing import ATB_FUNCTIONS
from ..operators.plugins import Export, exports
from ..operators.wheel import LEFT_OUT, callable_operators
from ..protocol.dtypes import ACL_DTYPES
from ..protocol.parameters import DESCRIPTOR_KINDS, IMPLICIT_KINDS, REAL_TYPES, WORD_TYPES, Answer, Parameter, Signature
from ..protocol.signatures import SIGNATURES, VALUE_WAIT_CALLS

_C_FILES = (
    "shim.c",
    "shim_places.c",
    "shim_posting.c",
    "shim_lines.c",
    "shim_callbacks.c",
    "shim_conditions.c",
    "shim_operators.c",
    "shim_atb.c",
)
_STAND_INS_MODULE = "npu_cts.emulator.operators.stand_ins"
_WRAPPED_CALLS = {
    "aclrtCreateEventExWithFlag": ("make_event", "p0, p1"),
    "aclrtDestroyEvent": ("destroy_event", "p0"),
    "aclrtRecordEvent": ("use_event", "RECORD_EVENT, p0, p1"),
    "aclrtStreamWaitEvent": ("use_event", "WAIT_FOR_EVENT, p1, p0"),
    "aclmdlRICaptureGetInfo": ("answer_with_zero", "p0, p1"),
    "HcclGetCommAsyncError": ("answer_with_zero", "p0, p1"),
    "aclrtHostRegisterV2": ("register_memory", "p0, p1, p2"),
    "aclrtHostUnregister": ("unregister_memory", "p0"),
}
"""Each has the function of the shim that sends its request or does without, and that function's further arguments."""
_LETTERS = {
    "str": "s",
    "tensor": "t",
    "tensors": "l",
    "scalar": "c",
    "scalars": "C",
    "ints": "i",
    "bools": "b",
    "floats": "f",
}


def source(config: MachineConfig) -> str:
    absent = () if config.platform.exports_value_waits else VALUE_WAIT_CALLS
    sizes = "".join(f"case {code}: return {size}; " for code, (_, size) in ACL_DTYPES.items())
    in_a_library = " || ".join(f'strstr(path, "{each}")' for each in LIBRARY_PATHS)
    operators, stand_ins = exports(config.plugins)
    missing = sorted({*callable_operators(), *ATB_FUNCTIONS} - {each.name for each in operators} - LEFT_OUT)
    return "\n".join(
        [
            *(Path(__file__).with_name(each).read_text() for each in _C_FILES),
            f"static size_t scalar_bytes(int32_t dtype) {{ switch (dtype) {{ {sizes}default: return 0; }} }}",
            f"static bool is_library(const char *path) {{ return {in_a_library}; }}",
            *(_function(index, each, stand_ins) for index, each in enumerate(SIGNATURES) if each.name not in absent),
            *(function for each in operators for function in _operator_functions(each)),
            *(function for name in missing for function in _missing_operator_functions(name)),
        ]
    )


def _function(index: int, signature: Signature, stand_ins: Sequence[str]) -> str:
    name = signature.name
    if signature.answer is Answer.ACCEPTED:
        return f"intptr_t {name}(void) {{ return 0; }}"
    declarations, puts = _declared_and_put(signature.parameters, "&request")
    head, body = f"{name}({declarations or 'void'})", f"struct buffer request = new_request({index}); {puts}"
    if name in ("aclrtLaunchHostFunc", "aclrtHostRegisterV2"):
        body = f"start_own_thread(); {body}"
    if name == "aclrtSetStreamFailureMode":  # It matters only where a card can break, and torch_npu makes 64 at once.
        body = f"if (!machine_watches_calls) return 0; {body}"
    if name == "aclInit" and stand_ins:
        code = f"__import__('importlib').import_module({_STAND_INS_MODULE!r}).install(*{list(stand_ins)!r})"
        body = f'run_python("{code}"); {body}'
    if signature.answer is Answer.TEXT:
        result = f'call("{name}", &request) ? NULL : strcpy(text, last_text)'
        return f"const char *{head} {{ static char text[TEXT_BYTES]; {body}return {result}; }}"
    if name in _WRAPPED_CALLS:
        function, arguments = _WRAPPED_CALLS[name]
        return f'int {head} {{ {body}return {function}("{name}", &request, {arguments}); }}'
    return f'int {head} {{ {body}return call("{name}", &request); }}'


def _operator_functions(operator: Export) -> Iterator[str]:
    """There are hundreds of these, so each leaves all that it can to `prepare`, and compiles quickly."""
    name = operator.name
    declarations, letters, values = _operator_arguments(tuple(operator.kinds))
    if name in ATB_FUNCTIONS:
        yield (
            f"int {name}GetWorkspaceSize({declarations}uint64_t *size, struct atb_operation **operation, void *context)"
            f" {{ union argument given[] = {{{values}}}; "
            f'return atb_prepare("{name}", {int(operator.asking)}, "{letters}", given, size, operation, context); }}'
        )
        yield _alias(name, "atb_launch")
        return
    prepare = "prepare_for_plugin" if operator.is_from_plugin else "prepare"
    yield (
        f"UNOPTIMISED int {name}GetWorkspaceSize({declarations}uint64_t *size, struct descriptor **executor) {{ "
        f"union argument given[] = {{{values}}}; "
        f'return {prepare}("{name}", {int(operator.asking)}, "{letters}", given, size, executor); }}'
    )
    yield _alias(name, "launch")
    if operator.updatable:
        yield _alias(f"{name}GetMaxWorkspaceSize", f"{name}GetWorkspaceSize")


@functools.cache
def _operator_arguments(kinds: tuple[str, ...]) -> tuple[str, str, str]:
    """Return the C parameters, the letters by which `prepare` knows their kinds, and their values for it."""
    declarations = letters = values = ""
    for position, kind in enumerate(kinds):
        if kind in REAL_TYPES:
            c_type, letter, member = REAL_TYPES[kind], "r", "real"
        elif kind in WORD_TYPES:
            c_type, letter, member = WORD_TYPES[kind], "w", "word"
        else:
            c_type, letter, member = "const void *", _LETTERS[kind], "pointer"
        declarations += f"{c_type} p{position}, "
        letters += letter
        values += f"{{.{member} = p{position}}}, "
    return declarations, letters, values


def _missing_operator_functions(name: str) -> Iterator[str]:
    """If it were not exported, torch_npu would turn to legacy operators, and the error would name one of those."""
    yield f'UNOPTIMISED int {name}GetWorkspaceSize(void) {{ return prepare_missing("{name}"); }}'
    yield _alias(f"{name}GetMaxWorkspaceSize", f"{name}GetWorkspaceSize")
    yield _alias(name, "atb_launch" if name in ATB_FUNCTIONS else "launch")


def _alias(name: str, function: str) -> str:
    return f'extern __typeof__({function}) {name} __attribute__((alias("{function}")));'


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
