"""Survival mathematics on sums: time grids, small cells and the Cox likelihood."""
