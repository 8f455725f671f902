"""How well scores rank patients, from a score table (see `life_table`).

`last` is the interval that ends at the horizon. Weighted figures need someone to be followed beyond it. Patients in one
group count as tied, unless the group has a `spread` (see `groups.Grouping`).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from surlon.survival.metrics.life_table import CENSORED, EVENT, beyond, censoring_survival, kaplan_meier, share

Spread = Tensor | float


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


def cumulative_dynamic_auc(table: Tensor, last: int, spread: Spread = 0) -> Tensor:
    """AUC(t) = Σ_ij w_i 1[T_i ≤ t, δ_i] 1[T_j > t] 1[r_i > r_j] / (Σ_i w_i 1[T_i ≤ t, δ_i] · Σ_j 1[T_j > t]).

    The weights are w_i = 1 / G(T_i). Uno et al., JASA 2007.
    """
    cases = table[:, : last + 1, EVENT] @ (1 / censoring_survival(table.sum(0))[: last + 1])
    controls = table[:, last + 1 :].sum((1, 2))
    concordant, comparable = _pairs(cases[:, None], controls[:, None], spread)
    return concordant / comparable


def mean_auc(tables: Sequence[Tensor], lasts: Sequence[int], spreads: Sequence[Spread] = ()) -> Tensor:
    """Σ_h AUC(t_h) (S(t_{h−1}) − S(t_h)) / (1 − S(t_H)): each horizon counts by the events that it adds.

    Lambert and Chevret, Statistical Methods in Medical Research 2016.
    """
    risk = 1 - kaplan_meier(tables[-1].sum(0))[list(lasts)]
    rankings = zip(tables, lasts, spreads or [0] * len(tables), strict=True)
    aucs = torch.stack([cumulative_dynamic_auc(*ranking) for ranking in rankings])
    return aucs @ risk.diff(prepend=risk.new_zeros(1)) / risk[-1]


def average_precision(table: Tensor, last: int) -> Tensor:
    """The mean, over cases, of the precision of calling that case and everyone ranked above it positive.

    Half of the others in a case's group count as above it. Counting them all would understate the precision of
    coarse groups. Cases weigh 1 / G(T_i−) and controls 1 / G(t), so the cases' share is the Kaplan-Meier risk.
    """
    followed = censoring_survival(table.sum(0))[: last + 1]
    cases = (table[:, : last + 1, EVENT] @ (1 / torch.cat([followed.new_ones(1), followed[:-1]]))).flip(0)
    controls = (table[:, last + 1 :].sum((1, 2)) / followed[-1]).flip(0)
    one_case = share(cases, table[:, : last + 1, EVENT].sum(1).flip(0))
    found = _ranked_before(cases) + one_case / 2
    return cases @ share(found, found + _ranked_before(controls)) / cases.sum()


def _events_and_survivors(table: Tensor, first: int, last: int) -> tuple[Tensor, Tensor]:
    """Each (groups, intervals). An event is comparable with all who outlast it or are censored in its interval."""
    return table[:, first : last + 1, EVENT], (beyond(table) + table[..., CENSORED])[:, first : last + 1]


def harrell_c(table: Tensor, last: int, spread: Spread = 0) -> Tensor:
    """The share of comparable pairs in which the earlier event has the higher score. Harrell et al., JAMA 1982."""
    return antolini_c([table], [last], [spread])


def uno_c(table: Tensor, last: int, spread: Spread = 0) -> Tensor:
    """Harrell's C with each pair weighted by 1 / G(T_i)². Uno et al., Statistics in Medicine 2011."""
    events, survivors = _events_and_survivors(table, 0, last)
    concordant, comparable = _pairs(events / censoring_survival(table.sum(0))[: last + 1] ** 2, survivors, spread)
    return concordant / comparable


def antolini_c(tables: Sequence[Tensor], lasts: Sequence[int], spreads: Sequence[Spread] = ()) -> Tensor:
    """Harrell's C with the ranking changing over time: events in (lasts[h − 1], lasts[h]] are ranked by tables[h].

    Antolini et al., Statistics in Medicine 2005, with the predicted curves read at the horizons.
    """
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    rankings = zip(tables, firsts, lasts, spreads or [0] * len(tables), strict=True)
    pieces = [_pairs(*_events_and_survivors(table, first, last), spread) for table, first, last, spread in rankings]
    concordant, comparable = torch.stack(pieces).sum(0)
    return concordant / comparable
