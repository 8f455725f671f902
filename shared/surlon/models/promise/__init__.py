"""PROMISE-AD (arXiv 2604.28055): its network, its mixture of hazards and its five losses."""
