"""`trainer_type: sac`."""
