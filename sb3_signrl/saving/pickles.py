"""
Translates a pickle into the plain data that `allowed.build` reads.

The pickle never meets a real class or function: each name in it yields a stand-in that notes what was asked of it.
A list of real callables would not do, since a pickle can combine them, set attributes on them, and forge a dtype.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from sb3_signrl.saving.allowed import KIND, RECORDS, VALUES, Refused, plain_dtype


class _Call:
    """Stands in for a class or function. An instance stands in for what calling it gives."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    items: list[Any]
    state: Any = None

    def __new__(cls, *args: Any) -> Self:
        if cls.name.startswith("cloudpickle."):  # It writes out code that cannot be imported.
            is_class = cls.name.endswith("_make_skeleton_class")
            raise Refused(f"the code of the class {args[1]}" if is_class else "the code of a function")
        if cls.name not in {*RECORDS, *VALUES, *_READERS, *_PARTS}:
            raise Refused(cls.name)
        call = super().__new__(cls)
        call.args = args
        call.items = []
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append([key, value])

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Call]:
        module = module.replace("numpy.core.", "numpy._core.")  # NumPy 1's spelling.
        module = module.removesuffix("._local")  # Where Python 3.13 has its paths.
        return type("Call", (_Call,), {"name": f"{module}.{name}"})


def translate(content: bytes) -> Any:
    return _plain(_Reader(io.BytesIO(content)).load())


def _plain(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_plain(item) for item in value]
        case tuple() | set():
            return _node(type(value).__name__, items=list(value))
        case dict():
            return _node("dict", items=[list(pair) for pair in value.items()])
        case type() if issubclass(value, _Call):
            return _node("class", name=value.name)
        case _Call() if value.name in RECORDS:
            return _node("record", name=value.name, state=value.state)
        case _Call() if value.name in VALUES:
            return _node("value", name=value.name, args=list(value.args))
        case _Call() if value.name in _READERS:
            return _READERS[value.name](value)
    raise Refused(value.name if isinstance(value, _Call) else type(value).__name__)


def _node(kind: str, **fields: Any) -> dict[str, Any]:
    return {KIND: kind} | {key: _plain(item) for key, item in fields.items()}


def _dtype(call: _Call) -> np.dtype:
    return plain_dtype(call.args[0]).newbyteorder(call.state[1])


def _array(content: bytes, dtype: _Call, shape: Any, order: str, axes: Any = None) -> dict[str, Any]:
    flat = np.frombuffer(content, _dtype(dtype))
    array = flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)  # type: ignore[call-overload]
    values = array.ravel()
    if values.tobytes() == values[:1].tobytes() * len(values):
        values = values[:1]  # The bounds of an image are one number many times over.
    return _node("array", dtype=array.dtype.str, shape=list(array.shape), values=values.tolist())


def _reconstructed(call: _Call) -> dict[str, Any]:
    _, shape, dtype, is_fortran, content = call.state
    return _array(content, dtype, shape, "F" if is_fortran else "C")


def _scalar(call: _Call) -> dict[str, Any]:
    dtype = _dtype(call.args[0])
    return _node("scalar", dtype=dtype.str, value=np.frombuffer(call.args[1], dtype).item())


def _generator(call: _Call) -> dict[str, Any]:
    # NumPy 2 keeps the state with the bit generator, beside its seed.
    return _node("generator", state=call.state or call.args[0].state[0])


_READERS: dict[str, Callable[[_Call], dict[str, Any]]] = {
    "collections.OrderedDict": lambda call: _node("ordered dict", items=call.items),
    "collections.deque": lambda call: _node("deque", items=call.items, maxlen=call.args[1] if call.args else None),
    "pathlib.PosixPath": lambda call: _node("path", parts=list(call.args)),
    "pathlib.WindowsPath": lambda call: _node("path", parts=list(call.args)),
    "numpy.dtype": lambda call: _node("dtype", name=_dtype(call).str),
    "numpy._core.numeric._frombuffer": lambda call: _array(*call.args),
    "numpy._core.multiarray._reconstruct": _reconstructed,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.random._pickle.__generator_ctor": _generator,
}
_PARTS = ("numpy.random._pickle.__bit_generator_ctor", "numpy.random.bit_generator.__pyx_unpickle_SeedSequence")
"""Met only inside a generator."""
