"""Policies: from what has happened so far to the next action. A new one gets a case in `registry`."""
