"""Checking, drafting, predicting and validating, from input files to results."""
