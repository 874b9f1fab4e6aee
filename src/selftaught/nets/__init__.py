"""Backbones by name, and heads."""
