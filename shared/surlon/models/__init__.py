"""The models, their inputs and their files."""
