"""The readers of class labels, masks and boxes."""
