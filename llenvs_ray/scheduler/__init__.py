"""The pool: it takes requests from any caller, and decides which runs next, on which node, and how often."""
