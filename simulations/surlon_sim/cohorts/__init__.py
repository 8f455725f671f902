"""Synthetic cohorts whose true risk is known."""
