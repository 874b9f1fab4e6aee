"""The labelling page and its server. What to show, and what it means, is decided in `active`."""
