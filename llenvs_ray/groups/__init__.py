"""Plays groups of rollouts on demand, and stores them. `RolloutPool` and the service are its doors."""
