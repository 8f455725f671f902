"""A cohort becomes tensors for a network, and a design matrix for the linear score."""
