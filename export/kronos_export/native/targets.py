"""The CPUs that a library can be built for, and how it finds out whether the one that it runs on will do."""

import platform
from collections.abc import Collection, Iterable

from kronos_rt.errors import OptionError

# For each of LLVM's x86 features that compiled code may use: CPUID's leaf and subleaf, the register from EAX = 0 to
# EDX = 3, the bit, and the registers that the operating system must save, as bits of XCR0.
_AVX, _AVX512 = 0x06, 0xE6
_X86_BITS = {
    "sse3": (1, 0, 2, 0, 0),
    "ssse3": (1, 0, 2, 9, 0),
    "sse4.1": (1, 0, 2, 19, 0),
    "sse4.2": (1, 0, 2, 20, 0),
    "movbe": (1, 0, 2, 22, 0),
    "popcnt": (1, 0, 2, 23, 0),
    "avx": (1, 0, 2, 28, _AVX),
    "fma": (1, 0, 2, 12, _AVX),
    "f16c": (1, 0, 2, 29, _AVX),
    "bmi": (7, 0, 1, 3, 0),
    "avx2": (7, 0, 1, 5, _AVX),
    "bmi2": (7, 0, 1, 8, 0),
    "avx512f": (7, 0, 1, 16, _AVX512),
    "avx512dq": (7, 0, 1, 17, _AVX512),
    "avx512ifma": (7, 0, 1, 21, _AVX512),
    "avx512cd": (7, 0, 1, 28, _AVX512),
    "avx512bw": (7, 0, 1, 30, _AVX512),
    "avx512vl": (7, 0, 1, 31, _AVX512),
    "avx512vbmi": (7, 0, 2, 1, _AVX512),
    "avx512vbmi2": (7, 0, 2, 6, _AVX512),
    "gfni": (7, 0, 2, 8, 0),
    "avx512vnni": (7, 0, 2, 11, _AVX512),
    "avx512bitalg": (7, 0, 2, 12, _AVX512),
    "avx512vpopcntdq": (7, 0, 2, 14, _AVX512),
    "avx512fp16": (7, 0, 3, 23, _AVX512),
    "avxvnni": (7, 1, 0, 4, _AVX),
    "avx512bf16": (7, 1, 0, 5, _AVX512),
    "lzcnt": (0x80000001, 0, 2, 5, 0),
    "sse4a": (0x80000001, 0, 2, 6, 0),
}
# For each of LLVM's Arm features: the entry of Linux's auxiliary vector, and its bit.
_ARM_BITS = {
    "lse": ("AT_HWCAP", 8),
    "fullfp16": ("AT_HWCAP", 9),
    "rdm": ("AT_HWCAP", 12),
    "rcpc": ("AT_HWCAP", 15),
    "dotprod": ("AT_HWCAP", 20),
    "sve": ("AT_HWCAP", 22),
    "sve2": ("AT_HWCAP2", 1),
    "i8mm": ("AT_HWCAP2", 13),
}

_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_X86_CPUS = {
    "x86-64": (),
    "x86-64-v2": _V2,
    **dict.fromkeys(["x86-64-v3", "haswell", "broadwell", "skylake"], _V3),
    **dict.fromkeys(["znver1", "znver2", "znver3"], (*_V3, "sse4a")),
    "alderlake": (*_V3, "avxvnni"),
    **dict.fromkeys(["x86-64-v4", "skylake-avx512"], _V4),
    **dict.fromkeys(["cascadelake", "icelake-server", "sapphirerapids"], (*_V4, "avx512vnni")),
    **dict.fromkeys(["znver4", "znver5"], (*_V4, "avx512vnni", "sse4a")),
}
_ARM_CPUS = {
    "generic": (),
    **dict.fromkeys(["neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"], ("lse", "rdm", "rcpc", "dotprod")),
}
_IS_ARM = platform.machine() == "aarch64"


def numba_environment(cpu: str) -> dict[str, str]:
    """Return the environment variables under which Numba compiles for the CPU of this name.

    Raises:
        OptionError: if it is not a known CPU of this machine's architecture.
    """
    cpus = _ARM_CPUS if _IS_ARM else _X86_CPUS
    if cpu not in cpus:
        raise OptionError(f"`cpu` must be one of {', '.join(cpus)}, not {cpu!r}")
    return environment_for(cpu, cpus[cpu])


def environment_for(cpu: str, features: Collection[str]) -> dict[str, str]:
    """Return the environment variables under which Numba compiles for a `cpu` with exactly these `features`."""
    # Other features that the name implies are turned off, so that the library checks for all that it uses.
    others = [name for name in (_ARM_BITS if _IS_ARM else _X86_BITS) if name not in features]
    switches = [*(f"-{name}" for name in others), *(f"+{name}" for name in features)]
    return {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ",".join(switches)}


def required_features(llvm_features: Iterable[str]) -> list[str]:
    """Return the features that a library has to check for, given LLVM's list such as ["+avx2", "-avx512f"]."""
    enabled = {feature[1:] for feature in llvm_features if feature.startswith("+")}
    return [name for name in (_ARM_BITS if _IS_ARM else _X86_BITS) if name in enabled]


_X86_TEST = """\
#include <cpuid.h>
static int has_bit(unsigned leaf, unsigned subleaf, int index, int bit, unsigned saved) {
    unsigned registers[4], low = 0, high = 0;
    if (saved && has_bit(1, 0, 2, 27, 0)) __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & saved) == saved &&
           __get_cpuid_count(leaf, subleaf, registers, registers + 1, registers + 2, registers + 3) &&
           registers[index] >> bit & 1;
}"""
_ARM_TEST = """\
#include <sys/auxv.h>
static int has_bit(unsigned long entry, int bit) { return getauxval(entry) >> bit & 1; }"""


def c_check(features: Iterable[str]) -> str:
    """Return C source for `missing_instructions()`, which names the first of `features` that the CPU lacks."""
    bits = _ARM_BITS if _IS_ARM else _X86_BITS
    tests = [f'    if (!has_bit({", ".join(map(str, bits[name]))})) return "{name}";' for name in features]
    head = "static const char *missing_instructions(void) {"
    return "\n".join([_ARM_TEST if _IS_ARM else _X86_TEST, head, *tests, "    return 0;", "}"])
