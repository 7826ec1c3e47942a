# For a task from state on one core. An update costs far more than a step, so there are few and
# cheap ones. Values travel through a quick target: with --n_step 3, old actions spoil them, and a
# walker can settle for falling and getting up again.
steps: 200000
prefill: 2000
eval_episodes: 3
batch_size: 128
updates_per_action: 0.5
update_burst: 16
critics: 1
mlp_layers: 2
num_units: 128
policy_units: 64
atoms: 51
cnn_depth: 8
discount: 0.99
tau: 0.1
policy_delay: 2
policy_lr: 2e-3
Q_lr: 2e-3
alpha_lr: 3e-3
lr_decay_updates: 50000
