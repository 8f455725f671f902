"""The public names that join a workflow to its report."""
