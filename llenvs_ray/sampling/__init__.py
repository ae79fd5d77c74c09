"""Which rollouts come next, and the statistics over their rewards. Pure logic, with no files, Ray or containers."""
