"""The built-in networks, and the layers that they share."""
