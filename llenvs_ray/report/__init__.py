"""Renders a dataset as a single HTML page, which has no scripts and loads nothing else."""
