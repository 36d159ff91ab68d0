"""A controller as a C header and source file."""

import inspect
import re
import textwrap
from collections.abc import Collection
from typing import Any

import jinja2
import numpy as np

from sb3_signrl.controllers.activations import ACTIVATIONS
from sb3_signrl.controllers.heads import CHOOSE, CLIP, SQUASH, THRESHOLD
from sb3_signrl.export import expressions, self_test
from sb3_signrl.export.description import Description
from signrl_envs.simulation import integrals

_HEADS = {SQUASH: "squash", CLIP: "clip", CHOOSE: "choose", THRESHOLD: "threshold"}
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
    """
    The files by name.

    A controller's `.c.jinja` template defines `<prefix>_outputs([memory,] inputs, outputs)` for policy.c.jinja.
    A `.h.jinja` template is the whole export.
    """
    controller = description.controller
    mean, mean_rest = description.split_mean()
    values = {
        **vars(description),
        **controller.head._asdict(),
        "module": inspect.getmodule(controller),  # For a template that needs its controller's constants or formulas.
        "prefix": prefix,
        "PREFIX": prefix.upper(),
        "head": _HEADS[controller.head.kind],
        "continuous": controller.head.kind in (SQUASH, CLIP),
        "weights": description.parameters.weights[0],
        "mean": mean,
        "mean_rest": mean_rest,
        "n_memory": controller.n_memory,
        "n_integrals": description.n_integrals,
        "n_measured": description.n_measured,
        "n_observed": description.n_measured + description.n_integrals,
        "integrals": integrals,
        "activations": ACTIVATIONS,
        "trace": expressions.trace,
    }
    if controller.template.endswith(".h.jinja"):
        return {f"{prefix}.h": _fill(controller.template, values)}
    values["test_inputs"], values["test_actions"] = self_test.vectors(description)
    return {f"{prefix}.{kind}": _fill(f"policy.{kind}.jinja", values) for kind in "hc"}


def _fill(template: str, values: dict[str, Any]) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
        extensions=["jinja2.ext.do"],
    )
    templates.filters |= {
        "text": _text,
        "identifiers": _identifiers,
        "number": _number,
        "array": _array,
        "formula": expressions.formula,
    }
    return templates.get_template(template).render(values).encode()


def _identifiers(names: Collection[str]) -> dict[str, str]:
    """A distinct C spelling for each Python name. Case is kept, and a letter beyond ASCII becomes its code point."""
    spellings: dict[str, str] = {}
    for name in names:
        escaped = "".join(letter if letter.isascii() else f"u{ord(letter):04x}" for letter in name)
        spellings[name] = name if name.isascii() else expressions.unused_name(escaped, {*names, *spellings.values()})
    return spellings


def _text(value: Any) -> str:
    """Safe inside a comment: nothing that ends one, continues a line or forms a trigraph. Units stay readable."""
    unsafe = r"[^\w .,:()\[\]/+=*^%°·'-]|\*(?=/)|(?<=/)\*"
    return re.sub(unsafe, "_", str(value))[:100]


def _number(value: float) -> str:
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _array(values: Any) -> str:
    lines = textwrap.wrap(", ".join(map(_number, np.ravel(values))), 112, break_on_hyphens=False)
    return "{" + lines[0] + "}" if len(lines) == 1 and len(lines[0]) < 80 else "{\n    " + "\n    ".join(lines) + "\n}"
