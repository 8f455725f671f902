"""Networks, objectives, and the trained model with its files."""
