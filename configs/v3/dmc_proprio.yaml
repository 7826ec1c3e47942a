# The Control Suite from state, at the size 1m.
observation: state
steps: 1.1e6
train_ratio: 1024
deter_size: 512
hidden_size: 64
num_units: 64
classes: 4
cnn_depth: 4
