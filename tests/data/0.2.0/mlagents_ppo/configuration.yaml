behaviors:
  Pole:
    trainer_type: ppo
    max_steps: 40
    time_horizon: 10
    summary_freq: 20
    checkpoint_interval: 500000
    keep_checkpoints: 5
    even_checkpoints: false
    threaded: false
    init_path: null
    self_play: null
    hyperparameters:
      learning_rate: 0.0003
      learning_rate_schedule: linear
      batch_size: 8
      buffer_size: 16
      beta: 0.005
      epsilon: 0.2
      lambd: 0.95
      num_epoch: 1
      beta_schedule: linear
      epsilon_schedule: linear
      shared_critic: false
    network_settings:
      normalize: true
      hidden_units: 4
      num_layers: 1
      vis_encode_type: simple
      deterministic: false
      goal_conditioning_type: hyper
      memory: null
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
        network_settings:
          normalize: false
          hidden_units: 128
          num_layers: 2
          vis_encode_type: simple
          deterministic: false
          goal_conditioning_type: hyper
          memory: null
    behavioral_cloning: null
default_settings: null
env_settings:
  env_path: null
  env_args: null
  base_port: 5005
  num_envs: 1
  num_areas: 1
  seed: 0
  timeout_wait: 60.0
  max_lifetime_restarts: 10
  restarts_rate_limit_n: 1
  restarts_rate_limit_period_s: 60.0
engine_settings:
  width: 84
  height: 84
  quality_level: 5
  time_scale: 20.0
  target_frame_rate: -1
  capture_frame_rate: 60
  no_graphics: false
  no_graphics_monitor: false
checkpoint_settings:
  run_id: mlagents_ppo
  results_dir: .
  initialize_from: null
  resume: false
  force: false
  inference: false
  load_model: false
  train_model: false
environment_parameters: null
torch_settings:
  device: null
debug: false
