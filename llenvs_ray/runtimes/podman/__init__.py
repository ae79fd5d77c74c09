"""Podman, as root or rootless, through a private API service."""
