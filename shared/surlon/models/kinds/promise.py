"""PROMISE-AD (arXiv 2604.28055): a temporal Transformer over visit tokens, and a mixture of hazards."""

from surlon.models.kinds import Kind
from surlon.models.promise.network import Promise

KIND = Kind(network=Promise, smoothness=(16, 0), mixture=True)
