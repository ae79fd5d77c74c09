"""Starts containers as gVisor sandboxes with `runsc`, whose checkpoints need no root."""
