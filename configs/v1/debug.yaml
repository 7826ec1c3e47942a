# Tiny networks and short episodes: checks an installation in about a minute. It learns nothing.
steps: 400
time_limit: 100
keep_shorter_limit: true
prefill: 200
eval_every: 200
log_every: 100
train_every: 100
train_steps: 5
pretrain: 5
batch_size: 4
batch_length: 8
horizon: 5
deter_size: 16
stoch_size: 4
num_units: 16
cnn_depth: 2
