"""Measurements behind docs/benchmarks.md. Run one with `python -m benchmarks.NAME`."""

import surlon  # noqa: F401 - before torch, so that its settings hold as in the `surlon` command
