"""This package streams images from WebDataset and Parquet shards."""
