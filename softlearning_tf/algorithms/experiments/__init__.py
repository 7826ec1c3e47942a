"""From an example and its flags to trials, their folders and their results."""
