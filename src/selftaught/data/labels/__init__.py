"""This package reads class labels, masks and boxes."""
