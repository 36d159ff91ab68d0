"""Values as people type them on a command line."""

import ast
import contextlib
import re
from collections.abc import Sequence
from typing import Any

from typer import BadParameter

_WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "null": None}
_WORDS |= {word: float(word) for word in ("inf", "infinity", "nan")}
_VAGUE = ("yes", "no", "on", "off")  # As text, each would count as true.


def count(text: str) -> int:
    """A whole number, also when written as 3e6 or 3_000_000."""
    with contextlib.suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise BadParameter(f"{text!r} is not a whole number. Write it as 500000 or 5e5.")


def key_values(pairs: Sequence[str] | None) -> dict[str, Any]:
    parsed = {}
    for pair in pairs or ():
        key, _, text = map(str.strip, pair.partition("="))
        if not (key and text):
            raise ValueError(f"The setting {pair!r} has no value. Write it as KEY=VALUE.")
        if re.fullmatch(r"[-+\d.e\s]*\d\s*,[-+\d.,e\s]*", text):
            raise ValueError(
                f"The setting {pair!r} is ambiguous. Write a number as 1.5 or 1500, and a list as [{text}]."
            )
        try:
            parsed[key] = literal(text)
        except ValueError as error:
            raise ValueError(f"`{key}`: {error}") from None
    return parsed


def literal(text: str) -> Any:
    """A Python or JSON literal, or else the text itself."""
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?\d+", text):  # Python refuses leading zeros.
        return int(text)
    try:
        return _value(ast.parse(text, mode="eval").body, text)
    except SyntaxError, TypeError:
        if text.startswith(("[", "(", "{")) or re.fullmatch(r"[-+]?[\d.]+\s*([*/^%\s][\d.*/\s]*)", text):
            raise ValueError(f"{text!r} is no number, list or dict. Write 0.5 or [1, 2], or quote text.") from None
        return text


def _value(node: ast.expr | None, text: str) -> Any:
    match node:
        case ast.Name(word) if word.lower() in _VAGUE:
            raise ValueError(f"{word!r} is ambiguous. Write true or false, or \"'{word}'\" for the text.")
        case ast.Name(word):
            return _WORDS.get(word.lower(), word)
        case ast.Constant(float(number)):
            # An exponent is how people write a large count, and a whole number serves wherever a float does.
            has_exponent = "e" in str(ast.get_source_segment(text, node)).lower()
            return int(number) if has_exponent and number.is_integer() and number < 2**53 else number
        case ast.Constant(None | int() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, text)
        case ast.UnaryOp(ast.UAdd(), operand):
            return +_value(operand, text)
        case ast.List(items):
            return [_value(item, text) for item in items]
        case ast.Tuple(items):
            return tuple(_value(item, text) for item in items)
        case ast.Dict(keys, items):
            return {_value(key, text): _value(item, text) for key, item in zip(keys, items, strict=True)}
    raise TypeError("Not a literal.")
