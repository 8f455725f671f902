"""FPCA-Cox: a Cox model on the principal component scores of the mean of a patient's scans so far."""

from surlon.models.kinds import Kind

KIND = Kind(damps_outliers=False, components="mean")
