# The Control Suite from pixels.
observation: image
steps: 1.1e6
train_ratio: 256
