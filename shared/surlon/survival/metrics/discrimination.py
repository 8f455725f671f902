"""How well scores rank patients, from a score table (see `life_table`).

`last` is the interval that ends at the horizon. Weighted figures need someone to be followed beyond it. Patients in one
group count as tied, unless the group has a `spread` (see `groups.Grouping`).
"""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor

from surlon.survival.metrics.life_table import (
    COMPETING,
    EVENT,
    Outcomes,
    aalen_johansen,
    at_risk,
    either_event,
    inverse_weights,
    outcomes_at,
    share,
)

Spread = Tensor | float
_SLICES = 8


def _ranked_before(counts: Tensor) -> Tensor:
    """For each group, the patients in earlier groups and half of its own."""
    return counts.cumsum(0) - counts / 2


def _pairs(first: Tensor, second: Tensor, spread: Spread) -> Tensor:
    """(2,) the concordant and the comparable pairs of one patient in `first` and one in the same column of `second`.

    Both are (groups, columns). The order within a group is unknown, and calling it a tie would understate any model
    that beats chance. The log odds of concordance are taken to grow in proportion to the distance between two
    patients, so a group's are its `spread` times those of the pairs that span two groups.
    """
    concordant, comparable = (first * _ranked_before(second)).sum(), first.sum(0) @ second.sum(0)
    within = (first * second).sum(1)
    # Haldane's half a pair on each side keeps the odds finite when the groups are in perfect order.
    right, wrong = concordant - within.sum() / 2 + 0.5, comparable - concordant - within.sum() / 2 + 0.5
    lead = torch.sigmoid(spread * (right / wrong).log()) - 0.5
    return torch.stack([concordant + (within * lead).sum(), comparable])


def cumulative_dynamic_auc(outcomes: Outcomes, spread: Spread = 0) -> Tensor:
    """AUC(t) = Σ_ij w_i w_j 1[r_i > r_j] / Σ_ij w_i w_j, over cases i and controls j.

    Uno et al., JASA 2007. A competing event makes a control: Blanche et al., Statistics in Medicine 2013.
    """
    concordant, comparable = _pairs(outcomes.cases[:, None], outcomes.controls[:, None], spread)
    return concordant / comparable


def horizon_weights(table: Tensor, lasts: Sequence[int]) -> Tensor:
    """(F(t_h) − F(t_{h−1})) / F(t_H): each horizon counts by the events that it adds.

    Lambert and Chevret, Statistical Methods in Medical Research 2016.
    """
    risk = aalen_johansen(table.sum(0))[list(lasts)]
    return risk.diff(prepend=risk.new_zeros(1)) / risk[-1]


def mean_auc(table: Tensor, lasts: Sequence[int], spread: Spread = 0) -> Tensor:
    aucs = torch.stack([cumulative_dynamic_auc(outcomes_at(table, last), spread) for last in lasts])
    return aucs @ horizon_weights(table, lasts)


def average_precision(outcomes: Outcomes, spread: Spread = 0) -> Tensor:
    """The mean, over cases, of the precision of calling that case and everyone ranked above it positive.

    Half of the others in a case's group count as above it. Groups with a `spread` are first cut into slices.
    """
    if isinstance(spread, Tensor):
        cases, controls = (each.flatten().flip(0) for each in _slices(outcomes, spread))
        found = _ranked_before(cases)
    else:
        cases, controls, events = (each.flip(0) for each in outcomes)
        found = _ranked_before(cases) + share(cases, events) / 2
    return cases @ share(found, found + _ranked_before(controls)) / cases.sum()


def _slices(outcomes: Outcomes, spread: Tensor) -> tuple[Tensor, Tensor]:
    """(groups, slices) the cases and the controls. Cases crowd at the top of a group, where precision is decided.

    Their log odds are taken to rise with the normal score of the rank, as steeply as a binormal curve with this AUC.
    """
    cases, controls, _ = outcomes
    sizes = (cases + controls).detach()
    ranks = sizes.cumsum(0)[:, None] - sizes[:, None] * (_SLICES - 0.5 - torch.arange(_SLICES)) / _SLICES
    place = torch.special.ndtri((ranks / sizes.sum()).clamp(1e-9, 1 - 1e-9))
    distance = sqrt(2) * torch.special.ndtri(cumulative_dynamic_auc(outcomes, spread).clamp(0.01, 0.99))
    risk = cases.detach().sum() / sizes.sum()
    slope = distance * (1 + risk * (1 - risk) * distance**2).sqrt() * (spread > 0)
    level = torch.logit((cases.detach() + risk) / (sizes + 1))
    log_odds = level[:, None] + slope[:, None] * (place - place.mean(1, keepdim=True))
    up, down = (torch.nn.functional.logsigmoid(side * log_odds).softmax(1) for side in (1, -1))
    return cases[:, None] * up, controls[:, None] * down


def _event_pairs(table: Tensor, first: int, last: int, spread: Spread, weight: Tensor | float = 1.0) -> Tensor:
    """`_pairs` of an event and anyone else at risk in its interval, or ruled out by a competing event by then.

    Wolbers et al., Biostatistics 2014. `weight` is that of a patient under observation in each interval.
    """
    others = (at_risk(table) - either_event(table)) * weight
    if table.shape[-1] > COMPETING:
        others = others + (table[..., COMPETING] * weight).cumsum(1)
    return _pairs((table[..., EVENT] * weight)[:, first : last + 1], others[:, first : last + 1], spread)


def harrell_c(table: Tensor, last: int, spread: Spread = 0) -> Tensor:
    """The share of comparable pairs in which the earlier event has the higher score. Harrell et al., JAMA 1982."""
    return antolini_c([table], [last], [spread])


def uno_c(table: Tensor, last: int, spread: Spread = 0) -> Tensor:
    """Harrell's C with each pair weighted by 1 / G(T_i−)². Uno et al., Statistics in Medicine 2011."""
    concordant, comparable = _event_pairs(table, 0, last, spread, inverse_weights(table.sum(0))[0])
    return concordant / comparable


def antolini_c(tables: Sequence[Tensor], lasts: Sequence[int], spreads: Sequence[Spread] = ()) -> Tensor:
    """Harrell's C with the ranking changing over time: events in (lasts[h − 1], lasts[h]] are ranked by tables[h].

    Antolini et al., Statistics in Medicine 2005, with the predicted curves read at the horizons.
    """
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    rankings = zip(tables, firsts, lasts, spreads or [0] * len(tables), strict=True)
    concordant, comparable = torch.stack([_event_pairs(*ranking) for ranking in rankings]).sum(0)
    return concordant / comparable
