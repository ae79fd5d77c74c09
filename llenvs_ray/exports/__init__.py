"""Exports a dataset in the formats that trainers read. Each format is a function that turns a `Selection` into rows."""
