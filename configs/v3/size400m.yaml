# The size 400m.
deter_size: 12288
hidden_size: 1536
num_units: 1536
classes: 96
cnn_depth: 96
