"""Choosing among the ways to a classifier: the candidates of `fit`, their folds and the verdict."""
