# Tiny networks and short episodes: checks an installation in seconds. It learns nothing.
steps: 400
time_limit: 50
keep_shorter_limit: true
envs: 2
rollout: 100
epochs: 2
batch_size: 16
eval_every: 200
eval_episodes: 2
log_every: 100
num_units: 8
cnn_depth: 2
