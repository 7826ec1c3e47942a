behaviors:
  Pendulum:
    trainer_type: sac
    max_steps: 40
    time_horizon: 10
    summary_freq: 20
    network_settings: {hidden_units: 4, num_layers: 1}
    hyperparameters: {batch_size: 4, buffer_size: 100, steps_per_update: 5, save_replay_buffer: true}
