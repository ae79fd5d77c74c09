"""Each benchmark measures the engine and its baseline in one run, and reports their ratio."""
