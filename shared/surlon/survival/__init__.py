"""Outcomes, likelihoods, baselines and metrics, as functions of arrays."""
