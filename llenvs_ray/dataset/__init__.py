"""The output folder: its manifest, its Parquet tables, and the values derived from them."""
