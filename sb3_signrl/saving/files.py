"""Model files: writing one without risk to the last, and telling why one cannot be read."""

import contextlib
import errno
import io
import json
import os
import shutil
import uuid
import zipfile
from pathlib import Path
from typing import Any

from stable_baselines3.common.save_util import open_path

SEARCH_FILE = "search.npz"  # Beside SB3's own members. Among its attributes, base64 would make saving slow.

FORMAT = 5
"""Raise this when the saved attributes or `SearchState` change. `SearchState.from_bytes` migrates older files."""


def write_atomically(path: str | os.PathLike, content: bytes) -> None:
    """The file is the old one or the new one, whenever the process dies."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            _sync(file.fileno())
        if target.exists():
            with contextlib.suppress(OSError):  # FAT and many network shares have no modes.
                shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _sync(descriptor: int) -> None:
    """Some file systems do not offer fsync. Others report there that the data was not written."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


def with_zip_suffix(path: str | os.PathLike) -> Path:
    """SB3's rule: only a name with no suffix at all gains one."""
    path = Path(path)
    return path if path.suffix else path.with_name(path.name + ".zip")


def read_model(source: Any) -> tuple[io.BytesIO, dict[str, Any]]:
    """An SB3 model file as a stream, and its attributes as JSON. Nothing is unpickled."""
    if isinstance(source, str | os.PathLike):
        if not Path(source).is_file() and Path(f"{source}.zip").is_file():
            source = f"{source}.zip"
        if not Path(source).is_file():
            raise FileNotFoundError(f"There is no model file at {str(source)!r}. Give the path of a saved .zip file.")
        content = Path(source).read_bytes()
    else:
        stream = open_path(source, "r")
        stream.seek(0)
        content = stream.read()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip() is not None or "policy.pth" not in archive.namelist():
                raise zipfile.BadZipFile
            return io.BytesIO(content), json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise ValueError(
            f"{str(source)!r} is truncated, damaged or not a model file. Use an intact copy or an earlier checkpoint."
        ) from error


def check_format(source: Any, attributes: dict[str, Any]) -> None:
    if "format_version" not in attributes:
        policy = attributes.get("policy_class", {}).get("__module__", "another library")
        raise ValueError(
            f"{str(source)!r} was not saved by SIGNRL: its policy is from {policy}. "
            "Load it with the algorithm that saved it."
        )
    if attributes["format_version"] > FORMAT:
        raise ValueError(
            f"{str(source)!r} has format {attributes['format_version']}, and this release reads up to {FORMAT}. "
            "Upgrade sb3-signrl."
        )
