"""The synchronous Python API, a thin wrapper of the async core."""
