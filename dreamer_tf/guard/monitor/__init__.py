"""Watches finite numbers for signs of failure: gradient health, checkups and findings."""
