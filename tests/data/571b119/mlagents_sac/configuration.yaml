behaviors:
  Pendulum:
    trainer_type: sac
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
      learning_rate_schedule: constant
      batch_size: 4
      buffer_size: 100
      buffer_init_steps: 0
      tau: 0.005
      steps_per_update: 5.0
      reward_signal_steps_per_update: null
      init_entcoef: 1.0
      save_replay_buffer: true
    network_settings:
      normalize: false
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
  run_id: mlagents_sac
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
