"""The attributes in a model file, which SB3 would pickle and unpickle."""

import base64
import contextlib
import io
import json
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.saving import allowed, pickles

_PICKLED = ":serialized:"  # SB3's mark.
_PLAIN = ":plain:"
_MALFORMED = (pickle.UnpicklingError, EOFError, AttributeError, LookupError, TypeError, ValueError, RecursionError)

_REMADE = {"ARS": ["weights"], "RecurrentPPO": ["_last_lstm_states"]}
"""Tensors that `_setup_model` replaces. Torch reads a pickled tensor with an unpickler of its own."""


def plain(content: bytes, **replacements: Any) -> bytes:
    """An SB3 model file with plain data in place of each pickle that holds only allowed types."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as target:
        attributes = json.loads(source.read("data"))
        for name, value in attributes.items():
            if name in replacements:
                attributes[name] = replacements[name]
            elif _has(value, _PICKLED):
                with contextlib.suppress(allowed.Refused, *_MALFORMED):
                    data = _data(value)
                    allowed.build(data)
                    attributes[name] = {_PLAIN: data}
        target.writestr("data", json.dumps(attributes))
        for member in source.namelist():
            if member != "data":
                target.writestr(member, source.read(member))
    return result.getvalue()


def custom_objects(
    cls: type, attributes: dict[str, Any], given: dict[str, Any] | None = None, trusted: bool = False
) -> dict[str, Any]:
    """
    The `custom_objects` with which `cls.load` unpickles nothing, unless the file is `trusted`.

    :param given: The user's own. What they replace is not read.
    """
    objects = dict.fromkeys(_REMADE.get(cls.__name__, ())) | (given or {})
    for name, value in attributes.items():
        if name in objects or (trusted and not _has(value, _PLAIN)):
            continue
        kind = f" ({value.get(':type:')})" if _has(value, _PICKLED) else ""
        with _refusing(f"The model's `{name}`{kind}"):
            allowed.check_no_method(cls, [name])
            if name == "env" and value is not None:  # SB3 would make it, and an id can name a module to import.
                raise allowed.Refused("an env")
            if _has(value, _PICKLED) or _has(value, _PLAIN):
                objects[name] = allowed.build(_data(value))
    return objects


def read_statistics(path: Path, trusted: bool = False) -> VecNormalize:
    """What `VecNormalize.save` wrote, with no env inside."""
    content = path.read_bytes()
    normalizer = None
    with _refusing(repr(str(path))), contextlib.suppress(*_MALFORMED):
        normalizer = pickle.loads(content) if trusted else allowed.build(pickles.translate(content))
    if not isinstance(normalizer, VecNormalize):
        raise ValueError(f"{str(path)!r} is not a VecNormalize file. Give one that `VecNormalize.save` wrote.")
    return normalizer


def _has(value: Any, mark: str) -> bool:
    return isinstance(value, dict) and mark in value


def _data(value: dict[str, Any]) -> Any:
    return value[_PLAIN] if _PLAIN in value else pickles.translate(base64.b64decode(value[_PICKLED]))


@contextlib.contextmanager
def _refusing(subject: str) -> Iterator[None]:
    remedy = "If you trust the file's author, pass `trusted=True` or --trusted."
    try:
        yield
    except allowed.Refused as refused:
        raise ValueError(f"{subject} holds {refused}, and opening that could run code. {remedy}") from None
    except _MALFORMED as error:
        raise ValueError(f"{subject} is damaged, or is not plain data: {error!r}. {remedy}") from error
