# The size 25m.
deter_size: 3072
hidden_size: 384
num_units: 384
classes: 24
cnn_depth: 24
