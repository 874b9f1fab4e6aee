"""Methods that learn by reconstructing or generating pixels."""
