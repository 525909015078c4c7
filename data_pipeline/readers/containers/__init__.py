"""Containers: the file formats (text, JSON, CSV, xlsx, Parquet), each read as a stream of frames."""
