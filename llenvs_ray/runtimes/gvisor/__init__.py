"""gVisor: Podman's images under `runsc`, whose checkpoints need no root."""
