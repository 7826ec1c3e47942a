"""Replays a fault to find where it began, and writes it down as an incident."""
