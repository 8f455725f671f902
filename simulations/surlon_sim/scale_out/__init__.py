"""Simulations on Ray. Only `engine` can be imported without the extra `ray`."""
