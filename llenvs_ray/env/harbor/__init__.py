"""A sandbox presented to Harbor's agents, to its verifier and to `harbor run` as one of Harbor's own environments."""
