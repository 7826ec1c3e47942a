"""The system behind `dreamer --agent`: its flags, files and schedules, for any `Method`."""
