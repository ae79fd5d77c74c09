"""Saving a container's state, and getting a new container back into it: by snapshot, by replay, or by both."""
