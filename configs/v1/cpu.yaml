# A small model that learns walker_walk from pixels on two cores.
steps: 80000
eval_every: 4000
action_repeat: 4
train_steps: 100
batch_size: 16
batch_length: 16
horizon: 10
deter_size: 128
stoch_size: 24
num_units: 128
cnn_depth: 8
model_lr: 1e-3
actor_lr: 3e-4
value_lr: 3e-4
discount: 0.98
action_init_std: 1
