"""The feature groups of the linear score, with the sums that each asks for."""
