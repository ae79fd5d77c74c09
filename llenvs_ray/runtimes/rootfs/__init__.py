"""Containers' root filesystems, and their changes as layers. This package runs in the node daemon."""
