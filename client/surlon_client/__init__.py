"""The hospital: the gate that every answer passes, and the node that connects outward."""
