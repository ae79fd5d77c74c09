"""Access to Podman, as root or rootless, for the image providers and the launchers."""
