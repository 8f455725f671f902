"""The Cox model: a linear score on the last observed values."""

from surlon.models.kinds import Kind

KIND = Kind(damps_outliers=False)
