"""The shape of a brain, measured: how much of each tissue lies where, and how its volume has changed."""
