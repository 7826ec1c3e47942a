"""What learning reads of past experience."""
