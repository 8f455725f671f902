"""Where the clipped gradient should spend its norm, judged from noisy gradients at zero.

Noise is the same in every coordinate, so a norm that is spread over hundreds of idle features leaves little signal in
any. Each round estimates every feature's association with the outcome, and the next one looks harder at the likely
ones.
"""

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.questions.allocation import has_few_features
from surlon.questions.gradients import LinearGradient
from surlon.questions.plan import private_plan

_PRIOR_VARIANCES = np.append(0, 2.0 ** np.arange(-2, 12, 2))
"""In units of the variance of chance."""
_DOUBT, _FIRST_DOUBT = 8, 2
"""Made-up features without signal in each block, which keep chance from passing for it."""
_SCREENING_EVENNESS, _EVENNESS_OF_A_FEW = 0.3, 0.8


class Evidence(Bundle):
    weighted_sum: Array
    precision: Array
    rounds: int = 0


def variance_shares(job: Job, at_zero: LinearGradient, blocks: NDArray[np.str_], events: float) -> Floats:
    """(features,) each feature's share of the score's variance. `at_zero.scale` is 0 for those left out."""
    plan, doubt = private_plan(job.study), _FIRST_DOUBT if job.first_method else _DOUBT
    used, release, noise = at_zero.scale != 0, plan.release("relevance", job.training), job.noise("relevance")
    # What sampling patients adds to the variance of a clipped gradient of a standardised feature.
    chance = events * min(release.sensitivity, 1)

    def shares(evidence: Evidence, evenness: float) -> Floats:
        found = used / used.sum()
        if evidence.rounds:
            estimate, variance = evidence.weighted_sum / evidence.precision, chance + 1 / evidence.precision
            signal = np.zeros(len(estimate))
            for block in np.unique(blocks[used]):
                members = blocks[used] == block
                signal[members] = _expected_squares(estimate[members], variance[members], chance, doubt)
            signal += 1e-3 * chance
            found[used] = (1 - evenness) * signal / signal.sum() + evenness / len(signal)
        return found

    def look(evidence: Evidence) -> Evidence:
        job.begin("prior scales", evidence.rounds, release.answers)
        scale = np.sqrt(shares(evidence, 1 - (1 - _SCREENING_EVENNESS) * evidence.rounds / (release.answers - 1)))
        total = job.ask(at_zero.replace(purpose="relevance", step=evidence.rounds, scale=scale))[: len(used)]
        return Evidence(
            weighted_sum=evidence.weighted_sum + (total * scale)[used] / noise**2,
            precision=evidence.precision + scale[used] ** 2 / noise**2,
            rounds=evidence.rounds + 1,
        )

    nothing = Evidence(weighted_sum=np.zeros(used.sum()), precision=np.zeros(used.sum()))
    evidence = job.checkpoint.iterate(release.name, nothing, look, lambda state: state.rounds >= release.answers)
    alike = has_few_features(job.study, plan.budget) and not job.first_method
    return shares(evidence, _EVENNESS_OF_A_FEW if alike else 0.05 + 0.45 * plan.budget.plenty)


def _expected_squares(estimate: Floats, variance: Floats, unit: float, doubt: float) -> Floats:
    """E[true² | estimate], under the mixture of centred normal priors that fits these estimates best, found by EM."""
    prior = _PRIOR_VARIANCES * unit
    total = prior + variance[:, None]
    log_likelihood = -(estimate[:, None] ** 2 / total + np.log(total)) / 2
    likelihood = np.exp(log_likelihood - log_likelihood.max(axis=1, keepdims=True))
    weights = np.ones(len(prior))
    for _ in range(30):
        belief = likelihood * weights
        belief /= belief.sum(axis=1, keepdims=True)
        weights = belief.sum(0) + doubt * (prior == 0) + 1e-9
    kept = prior / total
    return (belief * ((kept * estimate[:, None]) ** 2 + kept * variance[:, None])).sum(1)
