"""Several ways of training one study, tested on the same patients."""
