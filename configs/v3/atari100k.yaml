# Atari with 110,000 actions. Give the game with --task.
task: atari_pong
steps: 4.4e5
envs: 1
train_ratio: 256
action_repeat: 4
time_limit: 108000
full_atari: false
env_kwargs:
  repeat_action_probability: 0.0
  one_life: false
