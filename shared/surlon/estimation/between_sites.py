"""The check of a model without hazard ratios by site: does its score tell patients apart, or only their sites?"""

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from surlon.data.cohort.roles import Selection
from surlon.estimation.job import Job
from surlon.models.fitted import FittedModel
from surlon.questions.within_sites import WithinSiteSums, score_test
from surlon.survival.hazard_ratios import ScoreLoss, beyond_chance, ratio_text

_SHARE_KEPT, _FLAG_LEVEL = 0.75, 0.01


def between_sites(job: Job, model: FittedModel, selection: Selection, landmark: int) -> ScoreLoss | None:
    question = WithinSiteSums(model=model.of_cause("event"), selection=selection, landmark=landmark)
    return loss_within_sites(job.remember("score within sites", lambda: job.ask(question)))


def loss_within_sites(sums: NDArray[np.float64]) -> ScoreLoss | None:
    """From the total of `WithinSiteSums`, if the score loses over a quarter of its slope there, and beyond chance.

    Each slope is one of Newton's steps from 1, for one spread of the score. An honest but noisy score loses some
    wherever sites differ in true risk, so only the loss of more than half, itself beyond chance, counts as `most`.
    """
    scores, variances = np.column_stack([score_test(sums[:2], sums[2:5]), sums[5:]])
    if variances[0] <= 1e-9 * sums[0]:
        return None
    spread, variances = np.sqrt(variances[0] / sums[0]), variances.clip(1e-9 * variances[0])
    slopes, errors = spread * (1 + scores / variances), spread / np.sqrt(variances)
    pooled = ratio_text(slopes[0], errors[0])
    if variances[1] < 1e-6 * variances[0]:
        return ScoreLoss(pooled=pooled, within="none", most=True)
    lost = slopes[0] > 0 and slopes[1] < _SHARE_KEPT * slopes[0]
    if not (lost and beyond_chance(np.diff(slopes), errors[:, None] ** 2)[0]):
        return None
    # The two slopes' covariance is the variance of the pooled one, which is the efficient one.
    error = np.sqrt(max(errors[1] ** 2 - errors[0] ** 2, 0) + errors[0] ** 2 / 4)
    most = slopes[1] - slopes[0] / 2 < ndtri(_FLAG_LEVEL) * error
    return ScoreLoss(pooled=pooled, within=ratio_text(slopes[1], errors[1]), most=bool(most))
