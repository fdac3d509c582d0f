# BaselineREINFORCE with the natural gradient and nothing else. Choose this file with: --conf-file natural

default: &default
  policy: MlpPolicy
  n_timesteps: 200000
  natural_gradient: true

Hopper-v5: &mujoco
  <<: *default
  n_timesteps: 1000000

Walker2d-v5: *mujoco

HalfCheetah-v5: *mujoco

Swimmer-v5: *mujoco

Ant-v5: *mujoco

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
