"""The coordinator: asks the sites for sums, and trains and evaluates on them."""
