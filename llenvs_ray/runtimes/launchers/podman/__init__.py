"""Has Podman itself run a container. This is slower than runc alone, but it also works for compose tasks."""
