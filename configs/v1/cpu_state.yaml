# A small model that learns walker_walk from state on two cores.
observation: state
steps: 80000
train_steps: 100
batch_size: 16
batch_length: 24
horizon: 12
deter_size: 128
stoch_size: 24
num_units: 128
free_nats: 1
model_lr: 1e-3
actor_lr: 3e-4
value_lr: 3e-4
discount: 0.98
action_init_std: 1
