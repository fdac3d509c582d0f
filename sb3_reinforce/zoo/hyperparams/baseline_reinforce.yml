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
  whole_episodes: true
  target_kl: lin_0.025
  cg_damping: 0.3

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
  n_timesteps: 500000

# Each of these five takes about the time that PPO needs for a million steps.
Walker2d-v5: &mujoco
  <<: *natural
  n_timesteps: 5000000
  n_envs: 4
  n_steps: 1000
  whole_episodes: true
  gae_lambda: 0.95

Hopper-v5:
  <<: *mujoco
  n_timesteps: 4800000
  ent_coef: 0.001
  policy_kwargs: "dict(net_arch=[128, 128], log_std_init=-0.7)"

# Without the entropy bonus, sigma vanishes long before the end.
HalfCheetah-v5:
  <<: *mujoco
  n_timesteps: 6700000
  ent_coef: 0.003
  policy_kwargs: "dict(net_arch=[128, 128])"

# The best stroke pays only over a whole episode, so each episode tries one perturbed linear policy.
Swimmer-v5:
  <<: *mujoco
  n_timesteps: 5800000
  gamma: 0.9999
  gae_lambda: 1.0
  use_sde: true
  policy_kwargs: "dict(net_arch=[])"

# The contact forces are three quarters of the observation, and add more noise than they are worth.
Ant-v5:
  <<: *mujoco
  n_timesteps: 3400000
  env_kwargs: {include_cfrc_ext_in_observation: false}
  gamma: 0.99
  gae_lambda: 0.9

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
