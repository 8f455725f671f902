"""The coordinator: asks the sites for sums, and trains and evaluates on them."""

from surlon.protocol.offline import keep_flower_offline

keep_flower_offline()
