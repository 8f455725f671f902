"""The coordinator's side of a private study. All of it is post-processing of noisy sums, and costs no privacy."""
