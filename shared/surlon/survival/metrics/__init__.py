"""Discrimination, calibration and their intervals, as functions of count tables."""
