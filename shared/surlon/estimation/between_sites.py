"""Confounding by site in a model without hazard ratios: does its score tell patients apart, or only their sites?"""

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import Selection
from surlon.estimation.job import Job
from surlon.models.fitted import FittedModel
from surlon.questions.within_sites import WithinSiteSums, score_test
from surlon.survival.hazard_ratios import beyond_chance, ratio_text

_SHARE_KEPT = 0.75


def between_sites(job: Job, model: FittedModel, selection: Selection, landmark: int) -> tuple[str, ...]:
    """Both slopes in words, if the score loses over a quarter of its slope within sites, and beyond chance."""
    question = WithinSiteSums(model=model.of_cause("event"), selection=selection, landmark=landmark)
    return slopes_if_confounded(job.remember("score within sites", lambda: job.ask(question)))


def slopes_if_confounded(sums: NDArray[np.float64]) -> tuple[str, ...]:
    """From the total of `WithinSiteSums`. Each slope is one of Newton's steps from 1, for one spread of the score."""
    scores, variances = np.column_stack([score_test(sums[:2], sums[2:5]), sums[5:]])
    if variances[0] <= 1e-9 * sums[0]:
        return ()
    spread, variances = np.sqrt(variances[0] / sums[0]), variances.clip(1e-9 * variances[0])
    slopes, errors = spread * (1 + scores / variances), spread / np.sqrt(variances)
    pooled = f"the risk score has, for one standard deviation, about {ratio_text(slopes[0], errors[0])} pooled"
    if variances[1] < 1e-6 * variances[0]:
        return (f"{pooled} and none within sites",)
    if (
        slopes[0] > 0
        and slopes[1] < _SHARE_KEPT * slopes[0]
        and beyond_chance(np.diff(slopes), errors[:, None] ** 2)[0]
    ):
        return (f"{pooled} and {ratio_text(slopes[1], errors[1])} within sites",)
    return ()
