"""
Rewrites code so that its operators and calls go through functions of our choice.

It works on bytecode because a function from `eval`, a pipe or a pickle has no source.
"""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

type Instruction = tuple[str, int]

_EXTRA_STACK = 2
_TEMPLATE = next(dis.get_instructions(lambda: None))
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_INVERT": "invert"}


def nested(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of every function defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested(constant)


@functools.lru_cache(256)
def instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [use for part in nested(code) for use in dis.get_instructions(part)]


def names(uses: list[dis.Instruction], opname: str) -> tuple[str, ...]:
    return tuple(sorted({use.argval for use in uses if use.opname == opname}))


def handler_line(code: types.CodeType) -> int | None:
    """The line of the first `except` or `finally`, if there is one."""
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if this.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START":
            return following.line_number or code.co_firstlineno
    return None


def reroute(code: types.CodeType, hooks: Mapping[str, Callable[..., Any]]) -> types.CodeType:
    """
    A copy of the code that calls the hooks.

    :param hooks: A binary operator's symbol, such as "+=", for a function of (right, left) that replaces it.
        "neg" and "invert" replace the unary operators. "is" converts the operands of `is`, and "call" each callee.
    """
    slots = {name: len(code.co_consts) + i for i, name in enumerate(hooks)}

    def call(hook: str, n_operands: int = 1) -> list[Instruction]:
        # The operand that the swap leaves next to the hook is passed as `self`.
        return [("LOAD_CONST", slots[hook]), ("SWAP", n_operands + 1), ("CALL", n_operands - 1)]

    def replacement(old: dis.Instruction) -> list[Instruction]:
        name = old.opname
        argument = old.arg or 0
        if name == "BINARY_OP" and old.argrepr in hooks:
            return call(old.argrepr, 2)
        if name in _UNARY:
            return call(_UNARY[name])
        if name == "IS_OP":
            return [*call("is"), ("SWAP", 2), *call("is"), (name, argument)]
        if depth := {"CALL": argument + 2, "CALL_KW": argument + 3, "CALL_FUNCTION_EX": 4}.get(name):
            return [("SWAP", depth), *call("call"), ("SWAP", depth), (name, argument)]
        return [] if name == "EXTENDED_ARG" else [(name, argument)]

    olds = list(dis.get_instructions(code))
    pieces = [b"".join(_encode(*new) for new in replacement(old)) for old in olds]
    starts = list(itertools.accumulate((len(piece) // 2 for piece in pieces), initial=0))
    moved = dict(zip([*(old.offset for old in olds), len(code.co_code)], starts, strict=True))
    for i, old in enumerate(olds):
        if old.opcode in dis.hasjump:
            pieces[i] = _encode(old.opname, abs(moved[old.jump_target] - starts[i + 1]))
    return code.replace(
        co_code=b"".join(pieces),
        co_consts=(*code.co_consts, *hooks.values()),
        co_stacksize=code.co_stacksize + _EXTRA_STACK,
        co_linetable=bytes(_line_table(code.co_firstlineno, olds, pieces)),
        co_exceptiontable=bytes(_exception_table(code, moved)),
    )


def _encode(name: str, argument: int) -> bytes:
    """An instruction and its cache. Every jump has one length, so that none moves when it is aimed."""
    opcode = dis.opmap[name]
    n_bytes = 3 if opcode in dis.hasjump else max(1, (argument.bit_length() + 7) // 8)
    *high, low = argument.to_bytes(n_bytes)
    prefix = b"".join(bytes([dis.EXTENDED_ARG, byte]) for byte in high)
    instruction = _TEMPLATE._replace(opcode=opcode)
    return prefix + bytes([opcode, low]) + bytes(instruction.end_offset - instruction.cache_offset)


def _six_bit_groups(number: int) -> list[int]:
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _line_table(line: int, olds: list[dis.Instruction], pieces: list[bytes]) -> Iterator[int]:
    """Lines without columns, in the format of CPython's InternalDocs/code_objects.md."""
    for old, piece in zip(olds, pieces, strict=True):
        for units in itertools.batched(piece[::2], 8, strict=False):
            change = (old.line_number or line) - line
            line += change
            *groups, last = _six_bit_groups(2 * abs(change) + (change < 0))
            yield from (0b1110_1000 + len(units) - 1, *(group | 64 for group in groups), last)


def _exception_table(code: types.CodeType, moved: dict[int, int]) -> Iterator[int]:
    """Comprehensions and generators have entries too. The format is in InternalDocs/exception_handling.md."""
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start = moved[entry.start]
        encoded = []
        for number in (start, moved[entry.end] - start, moved[entry.target], 2 * entry.depth + entry.lasti):
            *groups, last = reversed(_six_bit_groups(number))
            encoded += [*(group | 64 for group in groups), last]
        encoded[0] |= 128
        yield from encoded
