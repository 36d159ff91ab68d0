"""
Makes Numba optimise a program once, as a whole.

Left alone, it optimises and assembles each function with all that it calls, and again for each of its callers.
Here a function stays as plain LLVM code until one that Python or C can call needs it.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core import cgutils, config, errors
from numba.core.codegen import JITCodeLibrary, RuntimeLinker
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu import CPUContext
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack, TargetConfig
from numba.core.types.functions import BaseFunction

_ENVIRONMENT = "_ZN08NumbaEnv"  # Begins the name of a function's link to Python objects, which `print` needs.
_WRAPPERS = ("_ZN7cpython", "cfunc.")


class Library(JITCodeLibrary):
    """The code of one function. If C can call it, it becomes `object_code`, and Numba's engine never holds it."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self.object_code = b""
        self.environments: dict[str, Any] = {}  # Of the functions that use theirs.
        self._parts: dict[str, llvm.ModuleRef] = {}
        self._uses_environment = False
        self._is_linked = False

    @property
    def codegen(self) -> Any:
        is_loaded = self._is_linked and not self.object_code
        return self._codegen if is_loaded else SimpleNamespace(set_env=self._keep_environment)

    def _keep_environment(self, name: str, environment: Any) -> None:
        if self._uses_environment:
            self.environments[name] = environment

    def add_ir_module(self, module: Any) -> None:
        text = cgutils.normalize_ir_text(str(module))
        self._uses_environment |= text.count(_ENVIRONMENT) > 1
        part = llvm.parse_assembly(text)
        part.name = module.name
        self.add_llvm_module(part)

    def add_llvm_module(self, module: llvm.ModuleRef) -> None:
        self._run(module, "sroa", "simplify_cfg", "refprune")
        self._parts[module.name] = module

    def _run(self, module: llvm.ModuleRef, *names: str) -> None:
        passes = llvm.create_new_module_pass_manager()
        for name in names:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, self._codegen._pass_builder())

    def _optimize_final_module(self) -> None:
        whole = self._final_module
        self._run(whole, "always_inliner", "global_dead_code_eliminate")
        # Without this round, long loops reach the vectoriser in a form that it gives up on.
        for function in whole.functions:
            if not function.is_declaration and not function.name.startswith(_WRAPPERS):
                self._optimize(function, llvm.PassBuilder.getFunctionPassManager)
        self._optimize(whole, llvm.PassBuilder.getModulePassManager)

    def _optimize(self, code: llvm.ModuleRef | llvm.ValueRef, pipeline: Any) -> None:
        options = llvm.create_pipeline_tuning_options(int(config.OPT))
        options.loop_vectorization = config.LOOP_VECTORIZE
        options.slp_vectorization = config.SLP_VECTORIZE
        # A plant's loops over its states must unroll for those over its lanes to vectorise. Elsewhere it gains nothing.
        options.loop_unrolling = "wrapper" not in self._parts
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        passes = pipeline(builder)
        passes.add_refprune_pass()
        passes.run(code, builder)

    def finalize(self) -> None:
        if "wrapper" in self._parts:
            self._load()
        elif "cfunc_wrapper" in self._parts:
            self._link()
            self._finalize_dynamic_globals()
            self.object_code = self._codegen._tm.emit_object(self._final_module)
        self._finalized = True

    @property
    def imports(self) -> list[str]:
        """The functions and data that it expects the process to have."""
        values = (*self._final_module.functions, *self._final_module.global_variables)
        return [value.name for value in values if value.is_declaration and not value.name.startswith("llvm.")]

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        """For others' code, which shares Numba's own functions with ours."""
        if not self._is_linked:
            self._load()
        return super()._get_module_for_linking()

    def _load(self) -> None:
        self._link()
        self._finalize_final_module()
        for name, environment in self.environments.items():
            self._codegen.set_env(name, environment)

    def _link(self) -> None:
        whole = self._final_module
        for library in _with_callees(self):
            self._reload_init |= library._reload_init
            if isinstance(library, Library):
                self.environments |= library.environments
                parts = list(library._parts.values())
            else:
                parts = [library._get_module_for_linking()]
            for part in parts:
                whole.link_in(part, preserve=True)
        _resolve_recursion(whole)
        exported = {function.name for part in self._parts.values() for function in part.functions if _is_own(function)}
        for function in whole.functions:
            if _is_own(function) and function.name not in exported:
                function.linkage = llvm.Linkage.internal  # So that no copy is left once it is inlined.
        self._optimize_final_module()
        whole.verify()
        self._is_linked = True


def _is_own(function: llvm.ValueRef) -> bool:
    return not function.is_declaration and function.linkage == llvm.Linkage.external


def _with_callees(root: Library) -> list[Any]:
    """Callers come first, since the linker drops a shared function that nothing has asked for yet."""
    order: dict[Any, None] = {}

    def visit(library: Any) -> None:
        if library not in order:
            for callee in library._linking_libraries if isinstance(library, Library) else ():
                visit(callee)
            order[library] = None

    visit(root)
    return list(reversed(order))


def _resolve_recursion(module: llvm.ModuleRef) -> None:
    """Functions that call each other do so through a pointer, which Numba would set only once they are loaded."""
    defined = {function.name for function in module.functions if not function.is_declaration}
    for pointer in [variable.name for variable in module.global_variables]:
        callee = pointer.removeprefix(RuntimeLinker.PREFIX)
        if callee in defined:
            definition = f'declare void @"{callee}"()\n@"{pointer}" = linkonce_odr constant ptr @"{callee}"'
            module.link_in(llvm.parse_assembly(definition))


def _wrap_if_cfunc(*arguments: Any, wrap: Any = CPUContext.create_cfunc_wrapper) -> None:
    """Numba gives each of its own functions an entry for C, which nothing uses."""
    if ConfigStack().top().no_compile:
        wrap(*arguments)


def _option_values(options: TargetConfig) -> dict[str, Any]:
    """As Numba's own, but quicker. It compares them twice for each overload that it tries."""
    return _defaults(options.__class__) | options._values


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {name: option.default for name, option in kind.options.items()}


def _remembering(resolve: Any) -> Any:
    """Numba tries all the overloads of an operator anew, for each use of it and in each round of inference."""
    known: dict[Any, Any] = {}

    def get_call_type(function: BaseFunction, context: Any, arguments: Any, keywords: Any) -> Any:
        options = ConfigStack.top_or_none()  # They select the overload's code. Kept, so that their id is not reused.
        key = (function, *arguments, *dict(keywords).items(), id(options))
        if key not in known:
            signature = resolve(function, context, arguments, keywords)
            known[key] = signature, function.get_impl_key(signature), options
        signature, function._impl_keys[signature.args], _ = known[key]
        return signature

    return get_call_type


def _resume_collecting() -> None:
    if not gc.get_freeze_count():  # This makes the new objects old, and saves scanning them all at once.
        gc.freeze()
        gc.unfreeze()
    gc.enable()


@contextlib.contextmanager
def as_a_whole() -> Iterator[None]:
    """Applies to all that Numba compiles meanwhile, which includes its own versions of NumPy's functions."""
    with global_compiler_lock, contextlib.ExitStack() as undo:
        context = cpu_target.target_context
        context.refresh()
        for owner, name, value in (
            (context.codegen(), "_library_class", Library),
            (type(context), "create_cfunc_wrapper", _wrap_if_cfunc),
            (TargetConfig, "values", _option_values),
            (BaseFunction, "get_call_type", _remembering(BaseFunction.get_call_type)),
            (errors.termcolor(), "errmsg", str),  # Typing makes thousands of errors that nobody reads.
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if gc.isenabled():  # Compiling makes millions of objects, and few of them are garbage before it ends.
            undo.callback(_resume_collecting)
            gc.disable()
        yield
