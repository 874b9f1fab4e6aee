"""Methods that match an image's views without negative examples."""
