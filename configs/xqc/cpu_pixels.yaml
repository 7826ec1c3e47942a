# For a task from pixels, on one core. Small, plain frames and long actions
# leave most of the time to the updates.
observation: image
render_quality: plain
image_size: 32
frame_stack: 2
image_shift: 2
dmc_defaults: {action_repeat: 4}
steps: 500000
prefill: 8000
eval_every: 25000
log_every: 5000
eval_episodes: 3
batch_size: 128
updates_per_action: 0.5
update_burst: 8
critics: 1
mlp_layers: 2
num_units: 256
policy_units: 128
cnn_depth: 16
latent_size: 64
discount: 0.98
n_step: 2
tau: 0.03
policy_delay: 2
policy_lr: 1e-3
Q_lr: 1e-3
alpha_lr: 1e-3
lr_decay_updates: 0
