"""The memory that an exported controller's data takes, counted in its C without a compiler."""

import re
from typing import NamedTuple

from sb3_signrl.export import c
from sb3_signrl.export.description import Description

_FLOAT_BYTES = 4


class Size(NamedTuple):
    """In bytes. Machine code, the stack and the self-test's vectors are not counted."""

    constants: int
    state: int
    is_whole: bool  # False for a `ControlLaw`, whose export is only its parameters.


def size_of(description: Description) -> Size:
    files = {name: content.decode() for name, content in c.render(description, "policy").items()}
    header = files["policy.h"]
    if "policy.c" not in files:
        n_parameters = len(re.findall(r"^#define POLICY_PARAM_", header, re.MULTILINE))
        return Size(_FLOAT_BYTES * n_parameters, _FLOAT_BYTES * description.controller.n_memory, is_whole=False)
    source = files["policy.c"].partition("#ifndef POLICY_NO_SELF_TEST")[0]
    arrays = re.findall(r"^static const float \w+\[\] = \{(.*?)\}", source, re.MULTILINE | re.DOTALL)
    fields = re.findall(r"^    float \w+\[(\w+)\];", header, re.MULTILINE)
    n_constants = sum(array.count(",") + 1 for array in arrays)
    n_state = sum(int(length) if length.isdigit() else description.controller.n_actions for length in fields)
    return Size(_FLOAT_BYTES * n_constants, _FLOAT_BYTES * n_state, is_whole=True)
