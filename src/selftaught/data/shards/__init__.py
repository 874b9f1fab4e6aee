"""Streaming images from WebDataset and Parquet shards."""
