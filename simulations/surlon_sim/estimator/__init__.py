"""A simulated federation as a scikit-learn estimator."""
