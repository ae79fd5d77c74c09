"""Policies choose the next action from what has happened so far. To add one, register it in `registry`."""
