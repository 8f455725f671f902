"""Measurements behind docs/benchmarks.md. Run one with `python -m surlon_sim.benchmarks.NAME`."""
