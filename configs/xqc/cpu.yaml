# Small networks and a high, constant rate, for a Control Suite or MuJoCo task on one core.
steps: 100000
prefill: 5000
eval_episodes: 3
batch_size: 128
updates_per_action: 1
mlp_layers: 2
num_units: 256
policy_units: 128
cnn_depth: 8
policy_lr: 1e-3
Q_lr: 1e-3
alpha_lr: 1e-3
lr_decay_updates: 0
