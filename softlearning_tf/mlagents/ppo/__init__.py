"""`trainer_type: ppo`, and the schedule that POCA shares with it."""
