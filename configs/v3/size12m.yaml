# The size 12m.
deter_size: 2048
hidden_size: 256
num_units: 256
classes: 16
cnn_depth: 16
