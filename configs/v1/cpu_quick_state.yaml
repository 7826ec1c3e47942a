# A small Dreamer for any task from state, on one core.
observation: state
dmc_defaults: {action_repeat: 4, discount: 0.97}
steps: 200000
prefill: 2000
train_every: 500
train_steps: 50
batch_size: 12
batch_length: 16
dataset_balance: true
deter_size: 96
stoch_size: 24
num_units: 96
mlp_layers: 2
gru_norm: true
dense_act: norm_swish
rec_entries: 100
reward_loss_scale: 5
free_nats: 1
kl_balance: 0.8
imag_starts: 6
horizon: 8
action_dist: auto
actent: 0.03
expl_amount: 0
model_lr: 2e-3
actor_lr: 1e-3
value_lr: 1e-3
