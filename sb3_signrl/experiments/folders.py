"""A run's folder. What it held stays until a new run has something to put in its place."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from sb3_signrl.saving import write_atomically

_PRODUCTS = ("model.zip", "vecnormalize.pkl", "run.json", "checkpoints", "tensorboard")


@contextlib.contextmanager
def made(path: Path | None, name: str) -> Iterator[Path]:
    """The folder `path`, or a new one in runs/. Folders made here are removed again if they stay empty."""
    parent = path or Path("runs")
    new = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    if path is None:
        path = _numbered(parent / name)
        new.insert(0, path)
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    finally:
        for folder in new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _numbered(stem: Path) -> Path:
    numbers = itertools.count(1)
    while True:
        path = stem.with_name(f"{stem.name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):  # Of runs that start together, only one can make it.
            path.mkdir(parents=True)
            return path


def statistics_file(model: Path) -> Path:
    checkpoint = re.fullmatch(r"(.*)_(\d+_steps)\.zip", model.name)
    return model.with_name(f"{checkpoint[1]}_vecnormalize_{checkpoint[2]}.pkl" if checkpoint else "vecnormalize.pkl")


class Folder:
    """
    :param settings: The content of run.json.
    :param resume: Add to the run that is there.
    :param overwrite: Replace it.
    """

    def __init__(self, path: Path, settings: bytes, resume: bool, overwrite: bool) -> None:
        self.path = path
        self._settings = settings
        self._earlier = self._contents()
        self._stale = self._earlier if overwrite else set()
        self.held_a_run = bool(self._earlier)
        if not self.held_a_run:
            with contextlib.suppress(FileExistsError), (path / "run.json").open("xb") as file:
                file.write(settings)
                return
        if not (self.held_a_run and (resume or overwrite)):
            raise FileExistsError(f"{str(path)!r} already holds a run. Pass --resume, --overwrite or another --out.")

    def write(self, files: dict[Path, bytes]) -> None:
        """The new files come first, so that the folder has a model whenever the process dies."""
        files = files | {self.path / "run.json": self._settings}
        for path, content in files.items():
            write_atomically(path, content)
        _remove(self._stale - files.keys())
        self._stale = set()

    def restore(self) -> None:
        """Remove what a run that could not start has left."""
        _remove(self._contents() - self._earlier)

    def _contents(self) -> set[Path]:
        products = [self.path / name for name in _PRODUCTS if (self.path / name).exists()]
        return {path for product in products for path in (product, *product.rglob("*"))}


def _remove(paths: Collection[Path]) -> None:
    for path in sorted(paths, reverse=True):  # A folder comes after its files.
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif not (path.is_symlink() or any(path.iterdir())):
            path.rmdir()
