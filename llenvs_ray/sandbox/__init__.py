"""A running container, the long-lived channel into it, and the two kinds of shell that run over that channel."""
