"""Everything that a coordinator can ask a site."""
