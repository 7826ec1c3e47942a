# The size 50m.
deter_size: 4096
hidden_size: 512
num_units: 512
classes: 32
cnn_depth: 32
