"""Scans, from files to arrays of one size."""
