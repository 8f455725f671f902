"""LoFPCA-Cox: a Cox model on the scores of a longitudinal principal component analysis of a patient's scans."""

from surlon.models.kinds import Kind

KIND = Kind(damps_outliers=False, components="longitudinal")
