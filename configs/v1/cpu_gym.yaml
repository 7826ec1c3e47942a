# A small model that learns gym_CartPole-v1 on two cores: a start for tasks that can end early.
steps: 40000
prefill: 1000
eval_every: 3000
eval_episodes: 5
train_every: 250
train_steps: 40
batch_size: 32
batch_length: 16
deter_size: 64
stoch_size: 16
num_units: 64
kl_scale: 0.1  # A few features weigh far less in the loss than an image does.
dataset_balance: true  # Or the ends of long episodes, which pcont must learn, are rarely seen.
actor_lr: 4e-5
value_lr: 3e-4
action_init_std: 1
