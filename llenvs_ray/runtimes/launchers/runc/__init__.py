"""Starts single containers with runc, from an OCI spec template. Podman's own life cycle costs several times more."""
