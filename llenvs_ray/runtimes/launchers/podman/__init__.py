"""Has Podman itself run a container. This is slower than the native launcher, but it also works without overlays."""
