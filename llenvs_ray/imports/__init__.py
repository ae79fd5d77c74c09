"""Imports trajectories that were played elsewhere, such as by `harbor run`, as a dataset that a job can branch from."""
