"""Frozen data types, the job file and errors. Imports nothing else of the engine."""
