"""Active learning: the sheet of labels, a model that follows it, and the choice of what to show next."""
