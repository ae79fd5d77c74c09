"""Ray: the cluster, and the actors that own containers and play rollouts in them."""
