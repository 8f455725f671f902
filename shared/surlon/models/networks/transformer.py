"""The Transformer encoder layer of SurLonFormer, which can compute some of its outputs without the rest."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_IN_A_LAUNCH = 65_535
"""CUDA's fused attention puts the batch on an axis of its grid that holds no more."""


class EncoderLayer(nn.Module):
    """Multi-head attention and a GELU feed-forward block, each followed by a residual sum and layer normalisation."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        # A key's bias shifts all of a query's attention scores alike, which the softmax ignores.
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.feed_forward_norm = nn.LayerNorm(width)
        # Each keeps its input's variance. With torch's smaller default, attention starts flat and is slow to focus.
        for projection in (self.query, self.key, self.value, self.output):
            nn.init.xavier_uniform_(projection.weight)

    def forward(
        self,
        queries: Tensor,
        tokens: Tensor,
        allowed: Tensor | None = None,
        attend: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        """The outputs for `queries` (n, q, width), which attend to `tokens` (n, t, width) where `allowed` (n, q, t).

        `attend` takes the place of torch's `scaled_dot_product_attention`.
        """
        if attend is None and len(queries) > _MOST_IN_A_LAUNCH:
            masks = None if allowed is None else allowed.expand(len(queries), -1, -1)
            pieces = (slice(start, start + _MOST_IN_A_LAUNCH) for start in range(0, len(queries), _MOST_IN_A_LAUNCH))
            return torch.cat([self(queries[n], tokens[n], None if masks is None else masks[n]) for n in pieces])
        heads = map(self._by_head, (self.query(queries), self.key(tokens), self.value(tokens)))
        mask = [] if allowed is None else [allowed[:, None]]
        kernel: Callable[..., Tensor] = attend or functional.scaled_dot_product_attention
        attended = kernel(*heads, *mask)
        return self._finish(queries, attended.transpose(1, 2).flatten(2))

    def summarise(self, summary: Tensor, tokens: Tensor) -> Tensor:
        """The output for one token, `summary` (n, width), which attends to itself and to `tokens` (n, t, width).

        With a single query it is far cheaper to carry the query back through the key projection, and to project the
        tokens' weighted mean, than to project every token twice.
        """
        by_head = (self.heads, -1)
        query = self.query(summary).unflatten(1, by_head)
        probe = torch.einsum("nhk,hkw->nhw", query * query.shape[-1] ** -0.5, self.key.weight.unflatten(0, by_head))
        weights = torch.cat([probe @ summary[:, :, None], probe @ tokens.mT], dim=-1).softmax(-1)
        mean = weights[..., :1] * summary[:, None] + weights[..., 1:] @ tokens
        attended = torch.einsum("nhw,hkw->nhk", mean, self.value.weight.unflatten(0, by_head))
        return self._finish(summary, attended.flatten(1) + self.value.bias)

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def _finish(self, queries: Tensor, attended: Tensor) -> Tensor:
        mixed = self.attention_norm(queries + self.output(attended))
        return self.feed_forward_norm(mixed + self.feed_forward(mixed))
