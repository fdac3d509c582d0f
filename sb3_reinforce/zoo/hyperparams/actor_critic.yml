default: &default
  policy: MlpPolicy
  n_timesteps: 100000

CartPole-v1:
  <<: *default
  learning_rate: lin_0.00015

Acrobot-v1:
  <<: *default
  n_timesteps: 60000
  learning_rate: 0.0003

Pendulum-v1:
  <<: *default
  n_timesteps: 300000
  n_envs: 16
  gamma: 0.95
  learning_rate: 0.0001
  critic_learning_rate: 0.003
  policy_kwargs: "dict(activation_fn=nn.ReLU)"

# The usual preprocessing; nothing here is tuned. AtariWrapper skips frames, so the game itself must not.
atari:
  <<: *default
  policy: CnnPolicy
  n_timesteps: 10000000
  env_kwargs: {frameskip: 1}
  env_wrapper: stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
