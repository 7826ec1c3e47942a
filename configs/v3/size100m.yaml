# The size 100m.
deter_size: 6144
hidden_size: 768
num_units: 768
classes: 48
cnn_depth: 48
