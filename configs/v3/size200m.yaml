# The size 200m.
deter_size: 8192
hidden_size: 1024
num_units: 1024
classes: 64
cnn_depth: 64
