"""What every system runs on: start-up, the driver, the collector, evaluation, export, diagnosis."""
