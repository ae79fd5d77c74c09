"""Everything that uses Ray: starting or joining it, following its nodes, and the actors that run requests."""
