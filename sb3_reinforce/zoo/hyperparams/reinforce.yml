default: &default
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1: *default

Acrobot-v1: *default

Pendulum-v1:
  <<: *default
  n_timesteps: 600000
  natural_gradient: true
  target_kl: lin_0.02
  n_steps: 4000
  gamma: 0.97

# Within the usual 200 steps every episode pays the same, which leaves nothing to learn from. Hence the longer limit.
MountainCar-v0:
  <<: *default
  n_timesteps: 600000
  env_kwargs: {max_episode_steps: 5000}
  natural_gradient: true
  target_kl: lin_0.02
  n_steps: 2000
  gamma: 0.999

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 80000
  use_sde: true
  sde_sample_freq: 32
  gamma: 0.9999
  policy_kwargs: "dict(log_std_init=-1)"

LunarLander-v3:
  <<: *default
  n_timesteps: 1000000
  n_steps: 2000
  learning_rate: lin_0.005

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
