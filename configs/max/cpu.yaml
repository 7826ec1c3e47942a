# Small models and short plans, for two cores.
n_exploration_steps: 2000
n_eval_episodes: 1
ensemble_size: 8
n_hidden: 64
n_layers: 2
batch_size: 64
learning_rate: 3e-3
exploring_model_epochs: 25
evaluation_model_epochs: 100
model_train_freq: 50
policy_actors: 32
policy_batch_size: 256
policy_n_hidden: 64
policy_tau: 0.02
policy_explore_episodes: 25
policy_exploit_episodes: 80
