"""Any Gymnasium env, on several cores. Whole episodes run inside SubprocVecEnv's workers."""

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_signrl import SIGNRL

if __name__ == "__main__":
    env = make_vec_env("CartPole-v1", n_envs=2, vec_env_cls=SubprocVecEnv)
    model = SIGNRL("MlpPolicy", env, seed=0).learn(100_000)
    print(f"Back end: {model.backend_used}. Mean return: {evaluate_policy(model, env)[0]:.0f}")
    env.close()
