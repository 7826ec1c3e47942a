"""`trainer_type: poca`."""
