"""SAC, XQC and SQL: their networks, losses and replay."""
