"""The text environment: episodes, grading, and the synchronous API over them."""
