"""What the coordinator's and the sites' long-lived processes have in common."""
