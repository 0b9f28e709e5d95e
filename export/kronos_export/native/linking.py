"""Linking the compiled code and the C shell into a shared library."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import get_type_hints

from kronos_export.native import targets
from kronos_export.native.entry import KERNELS_SYMBOL, REQUEST_SYMBOL, MachineCode
from kronos_export.native.model_file import HEADER_BYTES
from kronos_export.native.requests import MESSAGES, REPLY_WORDS, Bytes, Doubles, Operation, Request
from kronos_kernels.cpu.primitives import Words
from kronos_kernels.cpu.runner import CONTROL_WORDS, STOP
from kronos_rt.backends.native.folder import FORMAT, MANIFEST, MODEL_FILE
from kronos_rt.backends.opening import MAX_THREADS, MOST_DEFAULT_THREADS
from kronos_rt.data.visibility import CLIPPED, HIDDEN
from kronos_rt.errors import BackendError
from kronos_rt.forecast.settings import DEFAULT_HORIZON, PRESETS

C_SOURCES = Path(__file__).parent / "c"
_C_TYPES = {int: "int64_t ", Words: "int64_t *", Bytes: "uint8_t *", Doubles: "double *"}
# Symbols are bound at load, so that no update stops to look one up.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-fPIC",
    "-shared",
    "-pthread",
    "-fvisibility=hidden",
    "-Wl,-z,now,-z,defs,-z,noexecstack",
)


def c_compiler() -> list[str]:
    """Return the command of the C compiler: $CC, or else cc. Raises BackendError if it is not installed."""
    command = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise BackendError(
            f"a native export needs a C compiler, and {command[0]} is not installed: install gcc, or set CC"
        )
    return command


def _generated_header(build: int, cpu: str, features: Sequence[str]) -> str:
    constants = {
        "BUILD": f"INT64_C({build})",
        "CPU_NAME": f'"{cpu}"',
        "MANIFEST_FILE": f'"{MANIFEST}"',
        "MODEL_FILE": f'"{MODEL_FILE}"',
        "FORMAT_VERSION": FORMAT.version,
        "HEADER_BYTES": HEADER_BYTES,
        "CONTROL_WORDS": CONTROL_WORDS,
        "STOP": STOP,
        "REPLY_WORDS": REPLY_WORDS,
        "MAX_THREADS": MAX_THREADS,
        "DEFAULT_THREADS": MOST_DEFAULT_THREADS,
        "DEFAULT_HORIZON": DEFAULT_HORIZON,
        "DEFAULT_SAMPLES": PRESETS[None].samples,
        "HIDDEN": HIDDEN,
        "CLIPPED": CLIPPED,
        **{operation.name: operation.value for operation in Operation},
    }
    lines = [f"#define {name} {value}" for name, value in constants.items()]
    fields = [f"{_C_TYPES[hint]}{name};" for name, hint in get_type_hints(Request, include_extras=True).items()]
    lines.append(f"typedef struct {{ {' '.join(fields)} }} request;")
    # This is Numba's calling convention. A function returns 0 unless it raised an exception.
    lines.append(f"int32_t {REQUEST_SYMBOL}(int64_t *result, void **exception, int64_t request, int64_t build);")
    lines.append(f"int32_t {KERNELS_SYMBOL}(int64_t *result, void **exception, int64_t *, int64_t, int64_t, int64_t);")
    lines.append("static const struct { kronos_status status; const char *format; } PROBLEMS[] = {")
    for problem, (status, message) in MESSAGES.items():
        text = message.replace("{}", '%" PRId64 "')
        lines.append(f'    [{problem.value}] = {{KRONOS_ERROR_{status}, "{text}"}},')
    return "\n".join([*lines, "};", targets.c_check(features), ""])


def link_library(path: Path, code: MachineCode, cpu: str, features: Sequence[str]) -> None:
    """Write the shared library at `path`. $CFLAGS is added to the compiler's options.

    Args:
        path: the file to write.
        code: the compiled code.
        cpu: the name of the CPU that it is for.
        features: the features of that CPU that it may use.

    Raises:
        BackendError: if the C compiler is missing or fails.
    """
    with tempfile.TemporaryDirectory() as scratch:
        objects = [Path(scratch, f"{number}.o") for number in range(len(code.object_files))]
        for file, content in zip(objects, code.object_files, strict=True):
            file.write_bytes(content)
        Path(scratch, "generated.h").write_text(_generated_header(code.build, cpu, features), encoding="ascii")
        options = [*_FLAGS, f"-Wl,-soname,{path.name}", f"-I{scratch}", *shlex.split(os.environ.get("CFLAGS", ""))]
        command = [*c_compiler(), *options, str(C_SOURCES / "kronos_rt.c"), *map(str, objects), "-lm", "-o", str(path)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise BackendError(f"the C compiler could not link the library: {' '.join(result.stderr.split())[:2000]}")
