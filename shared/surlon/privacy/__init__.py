"""Releases, their noise and their accounting. Nothing here knows a study."""
