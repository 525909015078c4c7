"""File formats (text, JSON, CSV, xlsx, Parquet), read as a stream of raw records."""
