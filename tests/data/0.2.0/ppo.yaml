behaviors:
  Pole:
    trainer_type: ppo
    max_steps: 40
    time_horizon: 10
    summary_freq: 20
    network_settings: {hidden_units: 4, num_layers: 1, normalize: true}
    hyperparameters: {batch_size: 8, buffer_size: 16, num_epoch: 1}
