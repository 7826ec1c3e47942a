# Tiny networks and short episodes: checks an installation in seconds. It learns nothing.
steps: 400
time_limit: 50
keep_shorter_limit: true
prefill: 100
eval_every: 200
log_every: 100
batch_size: 16
mlp_layers: 2
num_units: 8
policy_units: 8
cnn_depth: 2
