"""Where images come from: Podman's store, podman-hpc's squashed images, or Apptainer's SIF files."""
