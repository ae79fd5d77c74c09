"""A job: a sampler asks for rollouts, the pool plays them, and the dataset stores them. Start at `run.py`."""
