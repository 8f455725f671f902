"""Simulated federations, synthetic cohorts and benchmarks."""

from surlon.protocol.offline import keep_flower_offline

keep_flower_offline()
