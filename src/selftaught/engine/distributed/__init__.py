"""Sharing each training step among several processes."""
