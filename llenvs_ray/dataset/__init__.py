"""Storage: the Parquet tables, the order in which they are written, the manifest, and reading them back."""
