"""This package finds, decodes and stores images, reads labels, and makes batches.

Decoding runs in worker processes. So that they start quickly, the modules that they load never import torch: only
`batches` does, and the sources built on it (`clips`, `renders`, `sentences` and `shards.stream`).
"""
