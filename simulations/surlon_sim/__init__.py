"""Simulated federations, synthetic cohorts and benchmarks."""
