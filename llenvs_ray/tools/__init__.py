"""Installs CRIU and gVisor's runsc from a Debian mirror, without root and without Debian's own programs."""
