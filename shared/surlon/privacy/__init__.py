"""Differential privacy: the plan, its accounting, per-patient gradients, and the noise."""
