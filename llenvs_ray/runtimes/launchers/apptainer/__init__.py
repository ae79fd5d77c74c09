"""Starts containers with `apptainer exec`, as an ordinary user."""
