"""Train the paper's controller, save it, and test it against pushes that it never met in training."""

import gymnasium as gym

from sb3_signrl import SIGNRL, DisturbanceWrapper
from sb3_signrl.analysis import evaluate

model = SIGNRL("MlpPolicy", gym.make("ContinuousCartPole-v0"), seed=0).learn()
model.save("cartpole")

env = DisturbanceWrapper(gym.make("ContinuousCartPole-v0", max_episode_steps=2000))
report = evaluate(SIGNRL.load("cartpole"), env)
print(f"Finished {report['completion_rate']:.0%} of the disturbed episodes; log10 xi = {report['log10_xi']:.2f}")
