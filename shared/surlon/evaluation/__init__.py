"""How good a model is, worked out from sums over the sites."""
