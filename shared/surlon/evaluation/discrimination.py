"""How well scores rank patients, from a score table (see `life_table`). Patients in one group count as tied.

`last` is the interval that ends at the horizon. Weighted figures need someone to be followed beyond it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from surlon.evaluation.life_table import CENSORED, EVENT, beyond, censoring_survival, kaplan_meier, share


def _ranked_before(counts: Tensor) -> Tensor:
    """For each group, the patients in earlier groups and half of its own."""
    return counts.cumsum(0) - counts / 2


def cumulative_dynamic_auc(table: Tensor, last: int) -> Tensor:
    """AUC(t) = Σ_ij w_i 1[T_i ≤ t, δ_i] 1[T_j > t] 1[r_i > r_j] / (Σ_i w_i 1[T_i ≤ t, δ_i] · Σ_j 1[T_j > t]).

    The weights are w_i = 1 / G(T_i). Uno et al., JASA 2007.
    """
    cases = table[:, : last + 1, EVENT] @ (1 / censoring_survival(table.sum(0))[: last + 1])
    controls = table[:, last + 1 :].sum((1, 2))
    return cases @ _ranked_before(controls) / (cases.sum() * controls.sum())


def mean_auc(tables: Sequence[Tensor], lasts: Sequence[int]) -> Tensor:
    """Σ_h AUC(t_h) (S(t_{h−1}) − S(t_h)) / (1 − S(t_H)): each horizon counts by the events that it adds.

    Lambert and Chevret, Statistical Methods in Medical Research 2016.
    """
    risk = 1 - kaplan_meier(tables[-1].sum(0))[list(lasts)]
    aucs = torch.stack([cumulative_dynamic_auc(table, last) for table, last in zip(tables, lasts, strict=True)])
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


def pairs(table: Tensor, last: int) -> Tensor:
    """(2, last + 1) the concordant and the comparable pairs, by the interval of the pair's first event.

    An event is comparable with everyone who outlasts it, and with those censored in its interval.
    """
    events = table[:, : last + 1, EVENT]
    survivors = beyond(table)[:, : last + 1] + table[:, : last + 1, CENSORED]
    return torch.stack([(events * _ranked_before(survivors)).sum(0), events.sum(0) * survivors.sum(0)])


def harrell_c(table: Tensor, last: int) -> Tensor:
    """The share of comparable pairs in which the earlier event has the higher score. Harrell et al., JAMA 1982."""
    concordant, comparable = pairs(table, last).sum(1)
    return concordant / comparable


def uno_c(table: Tensor, last: int) -> Tensor:
    """Harrell's C with each pair weighted by 1 / G(T_i)². Uno et al., Statistics in Medicine 2011."""
    concordant, comparable = pairs(table, last) @ censoring_survival(table.sum(0))[: last + 1] ** -2
    return concordant / comparable


def antolini_c(tables: Sequence[Tensor], lasts: Sequence[int]) -> Tensor:
    """Harrell's C with the ranking changing over time: events in (lasts[h − 1], lasts[h]] are ranked by tables[h].

    Antolini et al., Statistics in Medicine 2005, with the predicted curves read at the horizons.
    """
    firsts = [0, *(last + 1 for last in lasts[:-1])]
    pieces = [pairs(table, last)[:, first:] for table, first, last in zip(tables, firsts, lasts, strict=True)]
    concordant, comparable = torch.cat(pieces, 1).sum(1)
    return concordant / comparable
