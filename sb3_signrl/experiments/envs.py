"""Envs by name, as typed on a command line."""

import functools
import importlib
import importlib.machinery
import importlib.util
import multiprocessing
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_signrl.checks import check_choice
from signrl_envs import Plant
from signrl_envs.ranges import check_count


def names_a_file(source: str) -> bool:
    return source.lower().endswith(".py")


def absolute(name: str) -> str:
    """The name with a module in this folder spelled as its full path, so that it works from anywhere."""
    source, _, target = name.rpartition(":")
    file = Path(source if names_a_file(source) else f"{source}.py")
    return f"{file.resolve()}:{target}" if source and file.is_file() else name


def short_name(name: str) -> str:
    """The name without its module, fit for a folder."""
    return re.sub(r"[^\w.-]", "_", name.rpartition(":")[2])


def is_same(name: str, trained: str) -> bool:
    """Whether a name is that of the `trained` env, whose file may have been moved, renamed or copied."""
    source, _, target = name.rpartition(":")
    old_source, _, old_target = trained.rpartition(":")
    if target != old_target:
        return False
    file = Path(source)
    old_file = Path(old_source)
    if not (file.is_file() and old_file.is_file()):
        return True
    return file.name == old_file.name or file.read_bytes() == old_file.read_bytes()


def check_not_moved(name: str, remedy: str) -> None:
    source = name.rpartition(":")[0]
    if names_a_file(source) and not Path(source).is_file():
        raise FileNotFoundError(f"The env's file {source!r} was moved or deleted after training. {remedy}")


def make_env(name: str, /, **kwargs: Any) -> gym.Env:
    """
    :param name: An id; or "module:target" or "file.py:target", where the target is an id that the module registers,
        a `Plant`, or a function or class that makes an env.
    """
    source, _, target = name.rpartition(":")
    maker = getattr(import_source(source), target, None) if source else None
    try:
        if maker is None:
            return gym.make(target, **kwargs)
        if isinstance(maker, Plant):
            return maker.make(**kwargs)
        env = maker(**kwargs) if callable(maker) else maker
    except gym.error.UnregisteredEnv as error:
        raise ValueError(f"The env {name!r} is unknown. {error} For your own, write FILE.py:NAME.") from None
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise ValueError(f"The env {name!r} does not take {kwargs}: {str(error).split(' was raised')[0]}.") from None
    if env is maker or not isinstance(env, gym.Env):
        raise ValueError(f"{name!r} gives a {type(env).__name__}. Name a Plant, or a function that returns an env.")
    return env


@functools.cache
def import_source(source: str) -> ModuleType:
    if not names_a_file(source):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(source)
    if not Path(source).is_file():
        raise FileNotFoundError(f"There is no file {source!r}. Give it as FILE.py:NAME.")
    sys.path.append(str(Path(source).resolve().parent))  # For its own imports.
    # Python would find no loader for a suffix in capitals.
    loader = importlib.machinery.SourceFileLoader(f"_signrl_user_{Path(source).stem}", source)
    spec: Any = importlib.util.spec_from_file_location(loader.name, source, loader=loader)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def make_vec_env(name: str, kwargs: dict[str, Any], n_envs: int = 1, kind: str = "dummy") -> VecEnv:
    check_count("n_envs", n_envs)
    check_choice("vec_env", kind, ("dummy", "subproc", "ray"))
    makers: list[Any] = [lambda: Monitor(make_env(name, **kwargs))] * n_envs
    if kind == "dummy":
        return DummyVecEnv(makers)
    make_env(name, **kwargs).close()  # A mistake is better reported here than by a dying worker.
    if kind == "ray":
        return importlib.import_module("sb3_signrl.ray").RayVecEnv(makers)
    multiprocessing.set_forkserver_preload([__name__])  # Workers then share one import of torch.
    return SubprocVecEnv(makers)
