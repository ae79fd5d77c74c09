"""Watches the node that rollouts run on, so that a shortage or a suspension there never becomes a reward."""
