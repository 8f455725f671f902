"""A first study file, drafted from the data."""
