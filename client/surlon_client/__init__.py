"""The hospital: the gate that every answer passes, and the node that connects outward."""

from surlon.protocol.offline import keep_flower_offline

keep_flower_offline()
