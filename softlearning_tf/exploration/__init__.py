"""MAX, model-based active exploration (Shyam et al., 2019). Start reading at `planner.py`."""
