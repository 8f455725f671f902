"""Fitting a model from the sites' sums."""
