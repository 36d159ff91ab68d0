"""A2C and SIGNRL with the same callbacks, logging to one folder. See both with `tensorboard --logdir runs/both`."""

import sys

from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_signrl import baselines

ENV, N_ENVS = "ContinuousCartPole-v0", 8
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000

for name in ("a2c", "signrl"):
    env, eval_env = (baselines.normalized(name, make_vec_env(ENV, n)) for n in (N_ENVS, 1))
    evaluation = EvalCallback(eval_env, eval_freq=steps // 10 // N_ENVS, best_model_save_path=f"runs/{name}", verbose=0)
    checkpoints = CheckpointCallback(steps // 2 // N_ENVS, f"runs/{name}")
    model = baselines.make_model(name, env, seed=0, tensorboard_log="runs/both")
    model.learn(steps, [evaluation, checkpoints], tb_log_name=name)
    print(f"{name}: best mean return {evaluation.best_mean_reward:.1f}")
