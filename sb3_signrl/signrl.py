"""The SB3 algorithm."""

import contextlib
import io
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_signrl import rollout, saving
from sb3_signrl.checks import check_choice, warn
from sb3_signrl.controllers.heads import Head
from sb3_signrl.controllers.policy import ControllerPolicy
from sb3_signrl.controllers.tuned import Tuned
from sb3_signrl.loop import Loop
from sb3_signrl.policies import LinearPolicy, MlpPolicy, MultiInputPolicy, RecurrentPolicy
from sb3_signrl.rollout.vector import as_vec_env
from sb3_signrl.search.generation import Search
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.swarm import new_key
from sb3_signrl.structured import PID, ControlLaw
from sb3_signrl.training.budget import Budget
from sb3_signrl.training.choosing import check_loop, structured_policy, warn_if_memory_is_needed
from sb3_signrl.training.imitation import Teacher, imitate
from sb3_signrl.training.logs import start_counters, write_logs
from sb3_signrl.training.resuming import adapt_to
from sb3_signrl.training.session import Session
from signrl_envs.ranges import check_count

_CURVE_GROWTH = 1.25


class SIGNRL(BaseAlgorithm):
    """
    Swarm Intelligence Guided Neural Reinforcement Learning: a particle swarm searches a policy's weights.

    The defaults are meant for any env. `PAPER_HYPERPARAMS` gives the algorithm as published.

    :param policy: "MlpPolicy", "LinearPolicy", "MultiInputPolicy", "RecurrentPolicy", a `PID` or a `ControlLaw`.
    :param env: An env or its id, an SB3 VecEnv, a Gymnasium VectorEnv or an EnvPool.
    :param n_particles: The size of the swarm. It need not match the number of envs.
    :param n_eval_episodes: Episodes for each particle in each generation. By default this grows with age.
    :param inertia: The share of its velocity that a particle keeps (Eq. 7).
    :param cognitive: The pull towards a particle's personal best (Eq. 7).
    :param social: The pull towards the leader (Eq. 7). At 2 it takes a particle all the way, on average.
    :param gamma: The discount of the return that particles are ranked by (Eq. 5).
    :param normalize_observations: Fit the policy's own normaliser. Always off under `VecNormalize(norm_obs=True)`.
    :param common_starts: Give all particles of a generation the same episode seeds.
    :param rescore: Rank on this generation's episodes only. Personal bests then play again, which doubles
        the cost, so they are kept only if `cognitive` is above 0.
    :param turbulence: The standard deviation of the noise added to each velocity.
    :param blend_leader: Move the leader toward the better half and away from the worse, not to the single best.
    :param adapt_gains: Give each particle of a wide start a scale for each tensor of weights.
    :param centre_outputs: Search the outputs at the mean observation in place of the last biases.
    :param cooling: Adapt the turbulence: its size, and later its shape. Needs `selection="champion"`.
    :param restarts: Race the swarm against scouts from other starts. Needs `selection="champion"`.
    :param initial_weights: "wide" for random ones, "linear" for a linear law with no gain, "both" to race the two,
        "glorot", or "unit_interval" for positions and velocities in [0, 1).
    :param selection: The policy returned. "champion": the last leader that proved better on fresh episodes.
        "leader": the latest leader, untested. "average_return": Eq. 9.
    :param risk: Rank a particle by the "mean" of its episodes, the "worst", or the mean of this share of the worst.
    :param horizon: Train on only the first steps of each episode.
    :param episode_limit: An episode that runs longer is taken to be endless, which is an error.
    :param backend: "auto", "compiled", "episodes" or "stepped".
    :param n_threads: For the compiled back end; all cores by default. It does not change the result.
    :param learning_rate: Ignored; accepted for tools that pass it to every algorithm.
    :param device: Ignored: these networks are fastest on the CPU.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "LinearPolicy": LinearPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "RecurrentPolicy": RecurrentPolicy,
    }
    policy: ControllerPolicy
    search_state: SearchState

    def __init__(
        self,
        policy: str | type[ControllerPolicy] | PID | ControlLaw,
        env: GymEnv | VectorEnv | str | None,
        *,
        n_particles: int = 27,
        n_eval_episodes: int | None = None,
        inertia: float = 0.0,
        cognitive: float = 0.0,
        social: float = 2.0,
        gamma: float = 1.0,
        normalize_observations: bool = True,
        common_starts: bool = True,
        rescore: bool = True,
        turbulence: float = 1.0,
        blend_leader: bool = True,
        adapt_gains: bool = True,
        centre_outputs: bool = True,
        cooling: bool = True,
        restarts: bool = True,
        initial_weights: str = "both",
        selection: str = "champion",
        risk: str | float = "mean",
        horizon: int | None = None,
        episode_limit: int = 100_000,
        backend: str = "auto",
        n_threads: int | None = None,
        learning_rate: Any = 0.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        _init_setup_model: bool = True,
    ) -> None:
        is_class = isinstance(policy, type) and issubclass(policy, ControllerPolicy)
        if not (is_class or isinstance(policy, PID | ControlLaw)):
            check_choice("policy", policy, self.policy_aliases)
        if env is not None:
            env = maybe_make_env(as_vec_env(env), verbose)
            Head.of(env.action_space)  # Before SB3's own assertion, which names no remedy.
        elif _init_setup_model:
            raise ValueError("`env` is None. Give a Gymnasium env, a VecEnv or the id of an env.")
        if isinstance(policy, PID | ControlLaw):
            assert env is not None
            env = self._wrap_env(env, verbose)
            policy, policy_kwargs = structured_policy(policy, env, policy_kwargs)
        super().__init__(
            policy,
            env,
            learning_rate=0.0,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device="cpu",
            support_multi_env=True,
            seed=seed,
        )
        vars(self).update(vars(Settings.of(locals())))
        self.format_version = saving.FORMAT
        self.loop: Loop | None = None
        self.imitation_fit: float | None = None
        self._access: rollout.Access | None = None
        self.backend_used: str | None = None
        self.stop_reason: str | None = None
        self.needs_poles = False  # Whether a champion has been slowly unstable.
        self.learning_curve: list[list[float]] = []  # Steps, and the champion's median return in its latest match.
        self._session: Session | None = None
        if _init_setup_model:
            self._setup_model()
            super().set_random_seed(seed)  # As A2C does, but not again on loading.
            if isinstance(self.policy, MlpPolicy) and self.env:
                warn_if_memory_is_needed(type(self.policy).__name__, self.env)

    @property
    def tuned(self) -> dict[str, Any]:
        """The parameters of a `PID` or a `ControlLaw` by name, in the plant's own units."""
        controller, parameters = self.policy.lower()
        if not isinstance(controller, Tuned):
            raise AttributeError(f"Only a PID or a ControlLaw has `tuned`, and this is a {type(self.policy).__name__}.")
        return controller.tuned(parameters.weights[0])

    @property
    def generation(self) -> int:
        """The number of generations trained so far."""
        return self._n_updates

    def _setup_model(self) -> None:
        if self.seed is not None:
            check_count("seed", self.seed, lowest=0)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.policy = self.policy_class(self.observation_space, self.action_space, **self.policy_kwargs)  # type: ignore[assignment]
        if "env_info" in vars(self):
            self.loop = Loop.from_env_info(vars(self).pop("env_info"), vars(self).pop("needs_vec_normalize", False))
        if isinstance(self.loop, dict):
            self.loop = Loop.from_data(self.loop)
        search = self._make_search()
        if saved := vars(self).pop("saved_search", None):
            self.search_state = SearchState.from_bytes(saved, self.format_version)
            self.format_version = saving.FORMAT
        else:
            self.search_state = search.start(new_key(self.seed), warm=False)
        self._publish()

    def _make_search(self) -> Search:
        """With the hyperparameters as they are now: `load` and users may have set them directly."""
        normalize = not (self._vec_normalize_env and self._vec_normalize_env.norm_obs)
        return Search(Settings.of(vars(self)), self.policy.lower(), normalize)

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators, and the swarm's from here on."""
        super().set_random_seed(seed)
        if seed is not None:
            self.search_state = self.search_state.reseeded(seed)

    def set_env(self, env: GymEnv | VectorEnv, force_reset: bool = True) -> None:
        """Its normalising wrappers get the statistics that the model was trained with."""
        super().set_env(as_vec_env(env), force_reset)
        self._after_load(reseed=False)

    def _after_load(self, reseed: bool) -> None:
        if self.loop and self.env:
            rollout.restore_statistics(self.loop, self.env)
        if reseed:
            self.set_random_seed(self.seed)

    def _before_save(self) -> None:
        if self._session:
            self._session.clock.record_episodes()
        if self._access:
            self.loop = self._access.describe()
        elif self.loop is None and self.env:
            with contextlib.suppress(ValueError):  # Its workers are gone. The weights can still be saved.
                self.loop = rollout.describe(self.env)

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | str | None = "auto",
        tb_log_name: str = "SIGNRL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        max_generations: int | None = None,
        max_seconds: float | None = None,
    ) -> Self:
        """
        Train on from where the swarm is, until the first limit is reached.

        :param total_timesteps: Steps to train for; the last generation is finished.
            With no limit of any kind, a compiled plant trains until it stops improving, and any other env for
            3,000,000 steps. `stop_reason` then says what ended it.
        :param log_interval: Generations between logs, or None for no logs. By default a run logs about fifty times.
        :param max_generations: Generations to train for.
        :param max_seconds: Wall-clock time to train for. A generation that it cuts short is dropped.
        """
        budget = Budget(total_timesteps, max_generations, max_seconds, log_interval)
        search = self._make_search()
        with self._in_loop("learn") as access:
            start_counters(self, budget.nominal_steps, reset_num_timesteps, tb_log_name)
            self._session = session = Session(self, access, search, budget, self._init_callback(callback, progress_bar))
            with session.running():
                while not session.is_over():  # Pseudocode 1
                    search = session.search  # A callback may have set hyperparameters.
                    state = search.follow(self.search_state, self.policy.lower().parameters)
                    trial = search.ask(state)  # The particles' weights
                    episodes = session.play(trial)  # Their returns, Eq. 5
                    following, is_generation = search.tell(state, trial, episodes)  # Bests, and Eq. 7-9
                    self._commit(following, is_generation)
                    session.account(state, trial, episodes, is_generation)
        session.clock.end()
        return self

    @contextlib.contextmanager
    def _in_loop(self, action: str) -> Iterator[rollout.Access]:
        """Reach the envs, and keep the record of their loop up to date."""
        if self.env is None:
            raise ValueError(f"This model has no env. Pass `env` to `load`, or call `set_env`, before `{action}`.")
        with rollout.open_access(self.env) as access:
            loop = access.describe()
            if isinstance(controller := self.policy.lower().controller, Tuned):
                check_loop(controller, loop)
            if self.loop and action == "learn" and (self.generation or self.imitation_fit is not None):
                adapt_to(self.policy.lower(), self.loop, loop)
            self.loop = loop
            self._access = access
            try:
                yield access
            except BaseException:
                # Workers may be busy or gone, so what lies inside them stays as it was last described.
                self.loop = access.describe(ask_workers=False)
                raise
            finally:
                self._access = self._session = None
            access.call_all("set_gate", False)
            with access.statistics_held():
                self.env.reset()  # As after any SB3 algorithm, the env is ready to be stepped.
            self.loop = access.describe()

    def _commit(self, state: SearchState, generations: int) -> None:
        is_new = state.champion is not self.search_state.champion
        try:
            self.search_state, self._n_updates = state, self._n_updates + generations
            if is_new:
                self._publish()
        except KeyboardInterrupt:
            self._publish()  # A policy half written would later pass for one that the user had set.
            raise
        level = state.main.record.level
        if level > -math.inf and (not self.learning_curve or state.steps >= _CURVE_GROWTH * self.learning_curve[-1][0]):
            self.learning_curve.append([state.steps, level])

    def _publish(self) -> None:
        self.policy.lower().parameters.put(0, self.search_state.champion)

    def imitate(self, controller: Any, n_steps: int = 10_000) -> Self:
        """
        Fit the policy to an existing controller, so that `learn` starts from there.

        `imitation_fit` then holds how well it fits: the share of the variance of the controller's actions that the
        policy explains, or of its choices that it repeats. You are warned if that is under 0.9.

        :param controller: A function from one observation to an action, or any SB3 model, which keeps its own loop.
        :param n_steps: Env steps from which to learn it.
        """
        if not isinstance(self.policy, MlpPolicy):
            raise ValueError(f"`imitate` cannot fit a {type(self.policy).__name__}. Use an MlpPolicy, or call `learn`.")
        key = self.search_state.key
        teacher = Teacher(controller, self.env) if self.env else None
        with self._in_loop("imitate") as access:
            assert teacher is not None
            self.imitation_fit = imitate(self.policy, access, teacher, n_steps, self._make_search().measured, key)
        if self.verbose:
            print(f"The policy fits the controller to {self.imitation_fit:.1%}.")
        if self.imitation_fit < 0.9:
            warn(_POOR_FIT.format(self.imitation_fit))
        return self

    def dump_logs(self) -> None:
        """Write SB3's usual figures and the swarm's."""
        if self._session:
            self._session.clock.record_episodes()
        write_logs(self, self._session.figures() if self._session else {})

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "search_state", "stop_reason", "_session", "_access"]

    def save(self, path: Any, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Save the policy and the swarm. A failure leaves any earlier file at `path` as it was."""
        self._before_save()
        super().save(written := io.BytesIO(), exclude, include)
        content = io.BytesIO(saving.plain(written.getvalue(), loop=self.loop.to_data() if self.loop else None))
        with zipfile.ZipFile(content, "a") as archive:
            archive.writestr(saving.SEARCH_FILE, self.search_state.to_bytes())
        if isinstance(path, str | os.PathLike):
            saving.write_atomically(saving.with_zip_suffix(path), content.getvalue())
        else:
            open_path(path, "w").write(content.getvalue())

    @classmethod
    def load(
        cls,
        path: Any,
        env: GymEnv | VectorEnv | None = None,
        device: torch.device | str = "cpu",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        trusted: bool = False,
        **kwargs: Any,
    ) -> Self:
        """
        Load a model, as for any SB3 algorithm, but without running any code that the file holds.

        :param trusted: Unpickle whatever it holds. Needed only for a file with its author's own classes or functions.
        """
        stream, attributes = saving.read_model(path)
        saving.check_format(path, attributes)
        objects = saving.custom_objects(cls, attributes, custom_objects, trusted)
        with zipfile.ZipFile(stream) as archive:
            kwargs["saved_search"] = archive.read(saving.SEARCH_FILE)
        model = super().load(stream, as_vec_env(env), "cpu", objects, print_system_info, force_reset, **kwargs)
        model._after_load(reseed="seed" in kwargs)
        return model


_POOR_FIT = (
    "The policy fits only {:.0%} of what `controller` does. Give it a larger `net_arch` or more `n_steps`. "
    "A controller that has memory cannot be copied by a policy that has none."
)
