"""Everything that can be learnt about the data before training."""
