"""Losses, as pure functions. Each computes in at least fp32, whatever it is given."""
