"""Generates the stand-in CANN libraries, compiles them once, and points a program at them."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from npu_cts.reference.device.checker.origins import LIBRARY_PATHS
from npu_cts.reference.device.config import MachineConfig

from ...support.cache import cache_folder
from ...support.errors import SetupError
from ..dtypes import ACL_DTYPES
from ..operators.table import OPERATORS, UPDATABLE_OPERATORS
from ..signatures import (
    DESCRIPTOR_KINDS,
    IMPLICIT_KINDS,
    REAL_TYPES,
    SIGNATURES,
    VALUE_WAIT_CALLS,
    WORD_TYPES,
    Answer,
    Parameter,
    Signature,
    parameters_of,
)

ADDRESS_VARIABLE = "NPU_CTS_EMULATOR"
MARKER_SYMBOL = "npu_cts_emulated_cann"
_SHIM = "npu_cts_shim"
LIBRARY_FILE = f"lib{_SHIM}.so"
_CANN_LIBRARIES = (
    "ascendcl",
    "hccl",
    "acl_op_compiler",
    "ge_runner",
    "graph",
    "acl_tdt_channel",
    "opapi",
    "nnopbase",
)
# torch_npu looks for these under ASCEND_HOME_PATH, and needs nothing in them.
_CANN_FOLDERS = ("runtime", "compiler", "opp")
_C_FILES = ("shim.c", "shim_lines.c", "shim_operators.c")
# No kernel needs scratch memory, but an operator that is prepared for a capture is given some.
_WORKSPACE_BYTES = {"GetWorkspaceSize": 0, "GetMaxWorkspaceSize": 512}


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
    for stage, size in list(_WORKSPACE_BYTES.items())[: 1 + updatable]:
        yield (
            f"int {name}{stage}({declarations}, uint64_t *size, struct descriptor **executor) {{ "
            f"struct descriptor *arguments = new_descriptor(0); {puts}*size = {size}; "
            f"return prepare({index}, {int(updatable)}, arguments, executor); }}"
        )
    yield (
        f"int {name}(void *workspace, uint64_t size, struct descriptor *executor, void *stream) "
        f'{{ return launch("{name}", executor, stream); }}'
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


def find_compiler() -> list[str]:
    if sys.platform != "linux":
        raise SetupError("the emulator runs only on Linux, as torch_npu does")
    name, *flags = shlex.split(os.environ.get("CC", "")) or ["cc"]
    path = shutil.which(name)
    if path is None:
        raise SetupError(
            f"the emulator needs a C compiler, and {name!r} is not on PATH: install gcc or clang, or set CC"
        )
    return [path, *flags]


def build(config: MachineConfig) -> Path:
    """The folder that stands in for a CANN installation, from the cache if it is there."""
    compiler, text = find_compiler(), source(config)
    key = hashlib.sha256(repr((compiler, os.uname().machine, _CANN_LIBRARIES, text)).encode()).hexdigest()
    cache = cache_folder()
    home = cache / f"cann-{key[:16]}"
    if home.is_dir():
        return home
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch) / "cann"
            _compile(compiler, text, draft)
            draft.rename(home)
    except OSError as error:
        # Losing the rename to another run is as good as winning it.
        if not home.is_dir():
            raise SetupError(f"cannot build the emulator in {cache} ({error}): set XDG_CACHE_HOME") from error
    return home


def _compile(compiler: list[str], text: str, home: Path) -> None:
    for folder in ("lib64", *_CANN_FOLDERS):
        (home / folder).mkdir(parents=True)
    (home / "shim.c").write_text(text)
    (home / "empty.c").write_text("typedef int nothing;\n")

    def link(name: str, *inputs: str) -> None:
        command = [
            *compiler,
            "-shared",
            "-fPIC",
            "-O1",
            f"-Wl,-soname,lib{name}.so",
            "-o",
            f"lib64/lib{name}.so",
        ]
        done = subprocess.run([*command, *inputs], cwd=home, capture_output=True, text=True)
        if done.returncode != 0:
            raise SetupError(f"the C compiler {compiler[0]} cannot build the emulator:\n{done.stderr}")

    link(_SHIM, "shim.c", "-pthread")
    for library in _CANN_LIBRARIES:
        link(library, "empty.c", "-Llib64", "-Wl,--no-as-needed", f"-l{_SHIM}", "-Wl,-rpath,$ORIGIN")


def environment(base: Mapping[str, str], home: Path, address: str) -> dict[str, str]:
    """`base`, changed so that torch_npu loads the stand-in libraries and they call the server at `address`."""
    search_path = os.pathsep.join(filter(None, [str(home / "lib64"), base.get("LD_LIBRARY_PATH")]))
    return {
        **base,
        "LD_LIBRARY_PATH": search_path,
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        ADDRESS_VARIABLE: address,
    }
