"""A controller as a C header and source file."""

import inspect
import re
import textwrap
from typing import Any

import jinja2
import numpy as np

from sb3_signrl.controllers.heads import CHOOSE, CLIP, SQUASH, THRESHOLD
from sb3_signrl.export.description import Description
from sb3_signrl.export.symbols import Symbol
from signrl_envs.simulation import integrals

_TEST_VECTORS = 4
_HEADS = {SQUASH: "squash", CLIP: "clip", CHOOSE: "choose", THRESHOLD: "threshold"}
_OPERATORS = {
    "Add": "({} + {})",
    "Sub": "({} - {})",
    "Mul": "{} * {}",
    "Neg": "-({})",
    "Abs": "fabsf({})",
    "Equal": "({} == {})",
    "Greater": "({} > {})",
    "GreaterOrEqual": "({} >= {})",
    "LessOrEqual": "({} <= {})",
    "And": "({} && {})",
    "Not": "!{}",
}
# A header of one of these names, in the include path, would hide the system's.
_HEADERS = {
    "C": """assert complex ctype errno fenv float inttypes iso646 limits locale math setjmp signal stdalign stdarg
        stdatomic stdbit stdbool stdckdint stdcountof stddef stddefer stdfix stdint stdio stdlib stdmchar
        stdnoreturn string tgmath threads time uchar wchar wctype""",
    "POSIX": """aio cpio devctl dirent dlfcn endian fcntl fmtmsg fnmatch ftw glob grp iconv langinfo libgen libintl
        monetary mqueue ndbm netdb nl_types poll pthread pwd regex sched search semaphore spawn strings stropts
        syslog tar termios trace ucontext ulimit unistd utime utmpx wordexp""",
    "common": """alloca ar arduino argp argz arm_acle arm_math arm_neon byteswap cmsis_compiler cmsis_gcc cmsis_os
        conio cpuid crtdefs crypt direct elf emmintrin envz err error execinfo fastmath features fpu_control
        freertos fstab fts getopt ieee754 ieeefp ifaddrs immintrin intrin io lastlog link malloc mcheck memory
        mntent newlib obstack paths picolibc printf process pty reent resolv sal shadow share syscall sysexits
        tchar termio unwind utmp values varargs vcruntime wait windows winsock winsock2 xlocale xmmintrin""",
}
# C and POSIX keep the names that begin with these and an underscore for their libraries.
_RESERVED = r"(atomic|cnd|memory_order|mtx|posix|pthread|sig|stdc|thrd|tss)(_.*)?"
_WINDOWS_DEVICES = r"aux|con|nul|prn|com[0-9]|lpt[0-9]"


def check_prefix(prefix: str) -> None:
    if fault := _fault(prefix):
        raise ValueError(f"`prefix` is {prefix!r}, which {fault}. Give a name such as 'policy' or 'left_motor'.")


def _fault(prefix: str) -> str | None:
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", prefix):
        return "is not a C identifier of up to 40 letters, digits and underscores that starts with a letter"
    if "__" in f"{prefix}_":
        return "would make names with two underscores in a row, and C++ reserves those"
    name = prefix.lower()  # Macros are in capitals, and many file systems ignore case.
    for family, headers in _HEADERS.items():
        if name in headers.split():
            return f"would hide the {family} header <{name}.h>"
    if re.fullmatch(_RESERVED, name):
        return "would make names that C or POSIX reserves"
    if re.fullmatch(_WINDOWS_DEVICES, name):
        return "cannot name a file on Windows"
    return None


def render(description: Description, prefix: str) -> dict[str, bytes]:
    """The files by name."""
    controller = description.controller
    n_integrals = len(description.integral_limits)
    mean, mean_rest = description.split_mean()
    test_inputs, test_actions = _test_vectors(description)
    values = {
        **vars(description),
        **controller.head._asdict(),
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "head": _HEADS[controller.head.kind],
        "continuous": controller.head.kind in (SQUASH, CLIP),
        "weights": description.parameters.weights[0],
        "mean": mean,
        "mean_rest": mean_rest,
        "n_integrals": n_integrals,
        "n_measured": controller.n_inputs - n_integrals,
        "integrals": integrals,
        "test_inputs": test_inputs,
        "test_actions": test_actions,
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"text": _text, "number": _number, "array": _array, "formula": _formula}
    return {f"{prefix}.{kind}": templates.get_template(f"policy.{kind}.jinja").render(values).encode() for kind in "hc"}


def _test_vectors(description: Description) -> tuple[np.ndarray, np.ndarray]:
    """Inputs at several distances from the mean, so that some are likely not to saturate."""
    _, mean, scale = description.parameters
    draws = (
        np.random.default_rng(0).normal(size=(_TEST_VECTORS, mean.size)) * np.geomspace(0.01, 1, _TEST_VECTORS)[:, None]
    )
    inputs = (mean + draws / np.where(scale > 0, scale, 1.0)).astype(np.float32)
    return inputs, description.controller.act(description.parameters, inputs)[0]


def _formula(function: Any) -> str:
    """A Python function's result as a C expression of its arguments."""

    def write(operation: str, *operands: Any) -> Symbol:
        texts = [x.text if isinstance(x, Symbol) else f"{x!r}f" for x in operands]
        return Symbol(_OPERATORS[operation].format(*texts), write)

    return function(*(Symbol(name, write) for name in inspect.signature(function).parameters)).text


def _text(value: Any) -> str:
    """Safe inside a comment: nothing that ends one, continues a line or forms a trigraph."""
    return re.sub(r"[^A-Za-z0-9 _.,:()\[\]/+=-]", "_", str(value))[:100]


def _number(value: float) -> str:
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _array(values: Any) -> str:
    lines = textwrap.wrap(", ".join(map(_number, np.ravel(values))), 112, break_on_hyphens=False)
    return "{" + lines[0] + "}" if len(lines) == 1 and len(lines[0]) < 80 else "{\n    " + "\n    ".join(lines) + "\n}"
