"""The held channel into a container, and the two kinds of shell on top of it."""
