from dreamer_tf.guard.update.program import forget_graphs

forget_all = forget_graphs
