"""SB3's counters and logger, as its callbacks and its users expect them."""

import time
from collections import deque
from typing import Any

from stable_baselines3.common.utils import configure_logger, safe_mean


def start_counters(model: Any, steps: int, reset: bool, tb_log_name: str) -> None:
    """As SB3's `_setup_learn`, less its reset of the env, which would skip an episode and move VecNormalize."""
    model.start_time = time.time_ns()
    if model.ep_info_buffer is None or reset:
        model.ep_info_buffer = deque(maxlen=model._stats_window_size)
        model.ep_success_buffer = deque(maxlen=model._stats_window_size)
    if reset:
        model.num_timesteps = model._episode_num = 0
    model._num_timesteps_at_start = model.num_timesteps
    model._total_timesteps = model.num_timesteps + steps
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, tb_log_name, reset)


def write_logs(model: Any, figures: dict[str, float]) -> None:
    record = model.logger.record
    for name, value in figures.items():
        record(f"swarm/{name}", value)
    if model.ep_info_buffer:
        record("rollout/ep_rew_mean", safe_mean([info["r"] for info in model.ep_info_buffer]))
        record("rollout/ep_len_mean", safe_mean([info["l"] for info in model.ep_info_buffer]))
    if model.ep_success_buffer:
        record("rollout/success_rate", safe_mean(model.ep_success_buffer))
    elapsed = max(time.time_ns() - model.start_time, 1) / 1e9
    record("time/fps", int((model.num_timesteps - model._num_timesteps_at_start) / elapsed))
    record("time/iterations", model.generation, exclude="tensorboard")
    record("time/time_elapsed", int(elapsed), exclude="tensorboard")
    record("time/total_timesteps", model.num_timesteps, exclude="tensorboard")
    model.logger.dump(step=model.num_timesteps)
