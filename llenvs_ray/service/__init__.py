"""A pool behind HTTP. `client/` has the other end."""
