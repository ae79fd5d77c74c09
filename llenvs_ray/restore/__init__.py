"""The way back to a saved state: choosing it when the state is saved, and taking it."""
