"""Root filesystems as overlay mounts, and their changes as layers. Standard library only: the keeper runs it."""
