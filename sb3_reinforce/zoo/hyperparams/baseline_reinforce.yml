default: &default
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1: *default

Acrobot-v1: &normalized
  <<: *default
  n_timesteps: 150000
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer)"

Pendulum-v1:
  <<: *default
  natural_gradient: true
  n_steps: 2000

MountainCar-v0:
  <<: *normalized
  natural_gradient: true
  n_steps: 1000

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 80000
  use_sde: true
  sde_sample_freq: 32
  gamma: 0.9999
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-1)"

LunarLander-v3:
  <<: *default
  n_timesteps: 500000
  n_steps: 300
  learning_rate: 0.0015
  n_critic_epochs: 8
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, net_arch=[128, 128])"

Swimmer-v5: &mujoco
  policy: MlpPolicy
  n_timesteps: 3000000
  n_steps: 1000
  gamma: 0.9999
  learning_rate: lin_0.001
  max_grad_norm: 0.5
  critic_learning_rate: 0.003
  n_critic_epochs: 5
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-0.5)"

HalfCheetah-v5:
  <<: *mujoco
  gamma: 0.95
  learning_rate: lin_0.0025

Hopper-v5:
  <<: *mujoco
  gamma: 0.995

Walker2d-v5:
  <<: *mujoco
  gamma: 0.99
  learning_rate: lin_0.0018
  n_critic_epochs: 3

Ant-v5:
  <<: *mujoco
  gamma: 0.95
  n_steps: 2000
  learning_rate: lin_0.001
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-1.7)"

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
