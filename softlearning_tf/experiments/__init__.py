"""softlearning's commands and file layout: variants, trials, `ExperimentRunner`, `progress.csv`."""
