"""The decision process: episodes in text and tool mode, their budgets, grading and rewards."""
