# The extra tanh on actions that the paper's runs had.
squash_actions: true
