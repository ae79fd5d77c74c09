"""Taking snapshots, storing them, and probing for what one would miss."""
