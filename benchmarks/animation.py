"""The README's animation: `python -m benchmarks.animation`. The pushes are harder and closer than the paper's."""

import gymnasium as gym

from sb3_signrl import SIGNRL, DisturbanceWrapper, Step
from sb3_signrl.analysis.plots import save_animation

PUSHES = [Step(40, 25, length=4), Step(120, -25, length=4), Step(200, 12, length=50), Step(320, -12, length=50)]

if __name__ == "__main__":
    model = SIGNRL("MlpPolicy", "ContinuousCartPole-v0", seed=0).learn()
    env = gym.make("ContinuousCartPole-v0", max_episode_steps=440, render_mode="rgb_array")
    save_animation(model, DisturbanceWrapper(env, PUSHES), "docs/images/cartpole.gif")
