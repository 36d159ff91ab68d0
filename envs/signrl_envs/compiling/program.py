"""Machine code that stands apart from Numba: it can be kept on disk, loaded many times, and freed."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

NUMBERS = "signrl_numbers"
"""The symbol of the table from which a program reads its constants."""


class ObjectCode(NamedTuple):
    """A C function and all that it calls."""

    data: bytes
    entry: str
    imports: list[str]
    environments: dict[str, Any]  # Python objects that it reads, by symbol.
    owner: CFunc | None  # Set if it holds addresses in this process, such as that of a huge array.

    @classmethod
    def of(cls, function: CFunc) -> ObjectCode:
        library = function._library
        is_local = library.has_dynamic_globals or library.environments
        imports = [name for name in library.imports if name != NUMBERS]
        return cls(
            library.object_code, function.native_name, imports, library.environments, function if is_local else None
        )

    def can_load(self) -> bool:
        """LLVM would end the process if a symbol were missing."""
        context = cpu_target.target_context
        rtsys.initialize(context)
        if not all(map(llvm.address_of_symbol, self.imports)):
            context.refresh()  # Slow, and seldom needed.
        return all(map(llvm.address_of_symbol, self.imports))


@functools.cache
def processor() -> tuple[str, ...]:
    """Machine code is made for this one, and may not run on another that shares the disk."""
    return cpu_target.target_context.codegen().magic_tuple()


class Program:
    """
    Loaded code, with its own constants. Its `address` is valid as long as it lives.

    :param key: Equal for programs that differ only in their `numbers`.
    """

    def __init__(self, key: str, code: ObjectCode, numbers: Sequence[float] = ()) -> None:
        self.key = key
        self._code = code
        self._numbers = np.array(numbers, float)
        module = llvm.parse_assembly(f"@{NUMBERS} = external constant double")
        table = module.get_global_variable(NUMBERS)
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.add_global_mapping(table, self._numbers.ctypes.data)
        self._engine.remove_module(module)  # It would be compiled, though it is empty.
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code.data))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address(code.entry)
        for name, environment in code.environments.items():
            ctypes.c_void_p.from_address(self._engine.get_global_value_address(name)).value = id(environment)

    @functools.cached_property
    def ctypes(self) -> Any:
        """For a plant's program: its (record, lane, n_lanes), to call from Python."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(self.address)
