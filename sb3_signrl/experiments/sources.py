"""The user's own source files behind an env's name."""

import ast
import hashlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from sb3_signrl.experiments.envs import names_a_file

_OURS = ("sb3_signrl", "signrl_envs")


def digest(name: str) -> str:
    """Changes with an edit of the env's file, or of a module that it imports and that is not installed."""
    source = name.rpartition(":")[0]
    # Making the env has put its folder on the path.
    folders = [Path(entry).resolve() for entry in sys.path]
    libraries = [Path(prefix).resolve() / "lib" for prefix in (sys.prefix, sys.base_prefix)]
    local = [path for path in folders if not any(map(path.is_relative_to, libraries))]
    local = [path for path in local if path.name not in ("site-packages", "dist-packages")]
    waiting = [Path(source)] if names_a_file(source) else list(_files(source, local))
    contents: dict[Path, bytes] = {}
    while waiting:
        file = waiting.pop()
        if file not in contents:
            contents[file] = file.read_bytes()
            waiting.extend(_imported(file, contents[file], local))
    return hashlib.sha256(b"\0".join(contents.values())).hexdigest()


def _imported(file: Path, content: bytes, folders: Sequence[Path]) -> Iterator[Path]:
    """Read from the source, since an import inside `step` has not run yet."""
    for node in ast.walk(ast.parse(content, file)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files(alias.name, folders)
        elif isinstance(node, ast.ImportFrom):
            within = [file.parents[node.level - 1]] if node.level else folders
            for alias in node.names:
                yield from _files(f"{node.module or ''}.{alias.name}", within)


def _files(module: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The files of a module and of the packages around it."""
    parts = [part for part in module.split(".") if part]
    if not parts or parts[0] in _OURS:
        return
    for folder in folders:
        for depth in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))
