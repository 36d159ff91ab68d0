# SIGNRL's defaults are meant for every env, so these entries only set a budget.
default: &default
  policy: MlpPolicy
  n_timesteps: !!float 1e6

ContinuousCartPole-v0: {<<: *default, n_timesteps: !!float 3e6}
CartPole-v1: {<<: *default, n_timesteps: !!float 5e4}
Pendulum-v1: {<<: *default, n_timesteps: !!float 2e6}
MountainCar-v0: {<<: *default, n_timesteps: !!float 5e5}
MountainCarContinuous-v0: {<<: *default, n_timesteps: !!float 5e5}
Acrobot-v1: {<<: *default, n_timesteps: !!float 5e5}
Hopper-v5: {<<: *default, n_timesteps: !!float 3e6}
