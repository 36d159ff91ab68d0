"""
The interface of a controller: (parameters, observation, memory) -> (action, memory).

Every back end, `predict`, the search, analysis and export use only what is here. A kind of controller is a subclass of
`Controller`, a `law` for its structure, and a C template.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from gymnasium import spaces
from numba.extending import overload

from sb3_signrl.controllers.heads import Head
from sb3_signrl.controllers.simd import OPTIONS, from_lane, store, to_lane
from signrl_envs.compiling.jit import LANES, jit
from signrl_envs.simulation.simulator import aligned_zeros


class NotLowerable(ValueError):
    """A model or its loop has a part with no compiled form. The message names it."""


class Parameters(NamedTuple):
    """A row for each of several controllers of one structure. Their inputs are (observation - mean) * input_scale."""

    weights: np.ndarray  # float32
    mean: np.ndarray
    input_scale: np.ndarray

    def take(self, rows: np.ndarray | list[int]) -> Parameters:
        return Parameters(self.weights[rows], self.mean[rows], self.input_scale[rows])

    def put(self, row: int, one: Parameters) -> None:
        for own, given in zip(self, one, strict=True):
            own[row] = given[0]


class Frame(NamedTuple):
    """All that one step reads and writes. Each array is flat for one episode, or [entry][lane] for a pack of them."""

    weights: np.ndarray
    mean: np.ndarray
    input_scale: np.ndarray
    observation: np.ndarray
    memory: np.ndarray  # Zeros at the start of an episode.
    scratch: np.ndarray  # float32
    action: np.ndarray


class Tensor(NamedTuple):
    """A group of adjacent weights, and the scale on which to search it."""

    origin: np.ndarray  # The values that the search is centred on, flat.
    unit: float  # The standard deviation of the first positions.
    scale_rate: float  # How fast a particle may change that unit: see `search.genome`.
    is_matrix: bool


class Activity(NamedTuple):
    """What one of a controller's matrices does, over some sampled steps."""

    signals: np.ndarray  # What it multiplies, with a row for each sample. The constant 1 is left out.
    sensitivity: np.ndarray  # For each of its rows, the mean square of the outputs' derivatives by that row's result.


class LinearLaw(NamedTuple):
    """How a controller holds a linear law of its inputs and memory: in the first rows of its first matrix."""

    weights: np.ndarray  # Those of the law that has no gain.
    n_rows: int
    exits: np.ndarray  # For each row, the place of the weight that leads its unit to the output, if it can saturate.


def step(structure: Any, head: Head, frame: Frame) -> Any:
    """In compiled code: fill the frame's action and update its memory. Returns the action's saturated share."""
    raise NotImplementedError


def law(kind: type) -> Callable[[Any], Any]:
    """Makes a function the `step` of controllers whose structure is of this class."""

    def register(function: Any) -> Any:
        @overload(step, jit_options={**OPTIONS, "forceinline": True, "error_model": "numpy"}, strict=False)
        def choose(structure, head, frame):  # type: ignore[no-untyped-def]
            return function if structure.instance_class is kind else None

        return function

    return register


@dataclass(frozen=True)
class Controller(ABC):
    """
    All of a controller but its parameters.

    :param structure: A named tuple, whose class selects the compiled `law`.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    head: Head
    structure: Any

    template: ClassVar[str]  # In export/templates.
    is_tuned: ClassVar[bool] = False  # Whether it has a few parameters in the plant's own units, for a fixed law.

    @property
    def n_inputs(self) -> int:
        return spaces.flatdim(self.observation_space)

    @property
    def n_actions(self) -> int:
        return len(self.head.low)

    @property
    def n_memory(self) -> int:
        return 0

    @property
    def n_scratch(self) -> int:
        return 0

    @property
    def python_only(self) -> str | None:
        """The name of the part that has no compiled form, if there is one. Such a controller overrides `act`."""
        return None

    @abstractmethod
    def tensors(self, glorot: bool) -> list[Tensor]:
        """Its weights in order. With `glorot`, each unit is Glorot's standard deviation."""

    @abstractmethod
    def graph(self, g: Any, weights: np.ndarray, inputs: Any, memory: Any) -> tuple[Any, Any]:
        """Its outputs and its next memory, as nodes of an ONNX graph. Without a memory, that is None."""

    def matrices(self) -> list[np.ndarray]:
        """The indices of the weights that multiply signals, as matrices whose last column is for the constant 1."""
        return []

    def activity(self, weights: np.ndarray, inputs: np.ndarray, memory: np.ndarray) -> list[Activity]:
        """For each of `matrices`, given rows of normalised inputs and of the memory after they were taken in."""
        return []

    def linear_law(self) -> LinearLaw | None:
        """None if it cannot hold one."""
        return None

    def centre(self, weights: np.ndarray) -> None:  # noqa: B027
        """In each row, replace what is better to search, such as the outputs at the mean input, by the weights."""

    def uncentre(self, weights: np.ndarray) -> None:  # noqa: B027
        """The inverse of `centre`."""

    def input_weights(self, weights: np.ndarray) -> np.ndarray:
        """A view of the weights, with a column for each input."""
        raise NotLowerable(f"reordered inputs of a {type(self).__name__}")

    def with_input_limit(self, limit: float) -> Self:
        raise NotLowerable(f"clipped inputs of a {type(self).__name__}")

    def frame(self, parameters: Parameters, row: int = 0, lanes: tuple[int, ...] = ()) -> Frame:
        """A new frame that reads one row of the parameters in place."""
        zeros: Any = aligned_zeros if lanes else np.zeros
        return Frame(
            parameters.weights[row],
            parameters.mean[row],
            parameters.input_scale[row],
            observation=zeros((parameters.mean.shape[1], *lanes), float),
            memory=zeros((self.n_memory, *lanes), float),
            scratch=zeros((self.n_scratch, *lanes), np.float32),
            action=zeros((self.n_actions, *lanes), float),
        )

    def act(
        self,
        parameters: Parameters,
        observations: np.ndarray,
        memory: np.ndarray | None = None,
        which: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """
        The flat float64 action for each row of encoded observations, and the share of it that is saturated.

        :param memory: A row for each observation, which is updated in place. By default that of an episode's start.
        :param which: The row of the parameters for each observation. The first by default.
        """
        n = len(observations)
        observations = np.ascontiguousarray(observations, dtype=float)
        memory = np.zeros((n, self.n_memory)) if memory is None else memory
        if observations.shape != (n, parameters.mean.shape[1]) or memory.shape != (n, self.n_memory):
            raise ValueError(f"Give rows of {self.n_inputs} observed values, and of {self.n_memory} for the memory.")
        actions = np.empty((n, self.n_actions))
        saturation = np.empty(n)
        batch = (observations, memory, actions, saturation)
        if which is None and n >= LANES // 4:
            _act_in_packs(self.structure, self.head, self.frame(parameters, lanes=(LANES,)), *batch)
        else:
            which = np.zeros(n, np.int64) if which is None else which
            _act_in_turn(self.structure, self.head, parameters, which, np.empty(self.n_scratch, np.float32), *batch)
        return actions, saturation


class Lowered(NamedTuple):
    """A policy without torch."""

    controller: Controller
    parameters: Parameters


@jit
def _act_in_turn(
    structure: Any,
    head: Head,
    p: Parameters,
    which: np.ndarray,
    scratch: np.ndarray,
    observations: np.ndarray,
    memory: np.ndarray,
    actions: np.ndarray,
    saturation: np.ndarray,
) -> None:
    for row, k in enumerate(which):
        frame = Frame(p.weights[k], p.mean[k], p.input_scale[k], observations[row], memory[row], scratch, actions[row])
        saturation[row] = step(structure, head, frame)


@jit
def _act_in_packs(
    structure: Any,
    head: Head,
    frame: Frame,
    observations: np.ndarray,
    memory: np.ndarray,
    actions: np.ndarray,
    saturation: np.ndarray,
) -> None:
    share = np.empty((1, LANES))
    for first in range(0, len(observations), LANES):
        lanes = range(min(LANES, len(observations) - first))
        for k in lanes:
            to_lane(observations[first + k], frame.observation, k)
            to_lane(memory[first + k], frame.memory, k)
        store(share, 0, step(structure, head, frame))
        for k in lanes:
            saturation[first + k] = share[0, k]
            from_lane(frame.action, k, actions[first + k])
            from_lane(frame.memory, k, memory[first + k])
