# The size 1m, with small batches and a high rate, to learn on two cores.
steps: 40000
envs: 1
eval_every: 4000
train_ratio: 32
batch_size: 16
batch_length: 16
horizon: 10
discount_horizon: 100
model_lr: 5e-4
warmup: 100
deter_size: 512
hidden_size: 64
num_units: 64
classes: 4
cnn_depth: 4
