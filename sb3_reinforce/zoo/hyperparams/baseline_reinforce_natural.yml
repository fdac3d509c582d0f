# BaselineREINFORCE with the natural gradient. Choose this file with: --conf-file natural

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  natural_gradient: true
  n_steps: 2000

Hopper-v5: &mujoco
  <<: *default
  n_timesteps: 1500000
  gamma: 0.995
  target_kl: lin_0.015
  max_grad_norm: 0.5
  critic_learning_rate: 0.003
  n_critic_epochs: 8
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-0.5)"

Walker2d-v5:
  <<: *mujoco
  n_timesteps: 2500000

HalfCheetah-v5:
  <<: *mujoco
  n_timesteps: 3000000
  gamma: 0.96
  n_steps: 4000
  target_kl: lin_0.025
  ent_coef: 0.005
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-1, net_arch=[128, 128])"

Swimmer-v5:
  <<: *mujoco
  n_timesteps: 1500000
  gamma: 0.9999
  n_steps: 3000
  target_kl: lin_0.02
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, net_arch=dict(pi=[], vf=[64, 64]))"

Ant-v5:
  <<: *mujoco
  n_timesteps: 1200000
  gamma: 0.95
  n_steps: 4000
  target_kl: lin_0.025
  policy_kwargs: "dict(features_extractor_class=ObservationNormalizer, log_std_init=-1.7)"

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
