default: &default
  policy: MlpPolicy
  n_timesteps: 200000

CartPole-v1: *default

Acrobot-v1: *default

Pendulum-v1: &natural
  <<: *default
  natural_gradient: true

MountainCar-v0:
  <<: *natural
  n_timesteps: 500000
  gamma: 0.99

MountainCarContinuous-v0:
  <<: *default
  n_timesteps: 250000
  n_steps: 4000
  use_sde: true
  sde_sample_freq: 32
  gamma: 0.9999
  policy_kwargs: "dict(log_std_init=-1)"

LunarLander-v3:
  <<: *natural
  n_timesteps: 1000000

Hopper-v5: &mujoco
  <<: *natural
  n_timesteps: 1000000

Walker2d-v5: *mujoco

HalfCheetah-v5: *mujoco

# The best stroke pays only over a whole episode, so each episode tries one perturbed linear policy.
Swimmer-v5:
  <<: *mujoco
  n_steps: 4000
  gamma: 0.9999
  gae_lambda: 1.0
  use_sde: true
  policy_kwargs: "dict(net_arch=[])"

Ant-v5:
  <<: *mujoco
  gamma: 0.98
  gae_lambda: 0.9
  policy_kwargs: "dict(log_std_init=-1.5)"

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
