"""Tables of samples: CSV, TSV, JSON Lines and Parquet."""
