# The size 1m.
deter_size: 512
hidden_size: 64
num_units: 64
classes: 4
cnn_depth: 4
