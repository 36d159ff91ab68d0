"""Values in exported code. Python's operators on them write that code, so one formula serves Python, C and ONNX."""

from collections.abc import Callable
from typing import Any


def _operator(name: str, reflected: bool = False) -> Any:
    def apply(self: Symbol, *others: Any) -> Symbol:
        return self.write(name, *others, self) if reflected else self.write(name, self, *others)

    return apply


class Symbol:
    """:param write: Takes the name that ONNX has for an operation, and its operands."""

    __array_ufunc__ = None  # NumPy then leaves `array * symbol` to us.

    def __init__(self, text: str, write: Callable[..., Symbol], is_flag: bool = False) -> None:
        self.text = text
        self.write = write
        self.is_flag = is_flag

    __add__ = _operator("Add")
    __sub__ = _operator("Sub")
    __mul__ = _operator("Mul")
    __truediv__ = _operator("Div")
    __radd__ = _operator("Add", reflected=True)
    __rsub__ = _operator("Sub", reflected=True)
    __rmul__ = _operator("Mul", reflected=True)
    __rtruediv__ = _operator("Div", reflected=True)
    __neg__ = _operator("Neg")
    __abs__ = _operator("Abs")
    __gt__ = _operator("Greater")
    __lt__ = _operator("Less")
    __ge__ = _operator("GreaterOrEqual")
    __le__ = _operator("LessOrEqual")
    __and__ = _operator("And")

    def __ne__(self, other: Any) -> Any:
        return self.write("Not", self.write("Equal", self, other))
