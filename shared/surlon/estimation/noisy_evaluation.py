"""Private evaluation: two questions to the test patients, whose whole budget they are."""

from math import pi, sqrt

import numpy as np
from scipy.special import ndtr, ndtri

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.estimation.job import Job
from surlon.models.fitted import FittedModel
from surlon.questions.horizon_tables import HorizonTables, ScoreSpread, reference_hazards
from surlon.survival.metrics.life_table import EVENT
from surlon.survival.metrics.noisy_tables import NoisyTables
from surlon.survival.metrics.results import Evaluation

_FEWEST_GROUPS, _MOST_GROUPS = 3, 48
_LEAST_SPREAD, _MOST_SPREAD = 0.2, 3
_NO_LATE_ENTRANTS = "based only on the patients who were under observation at the landmark"


def evaluate_privately(job: Job, model: FittedModel, test: Selection) -> Evaluation:
    """The score groups are the quantiles of a normal curve with the scores' noisy mean and spread."""
    study, prediction = job.study, job.study.prediction
    patients, total, size = job.ask(ScoreSpread(selection=test, model=model)) / ScoreSpread.PARTS
    patients = max(patients, 1 + job.noise("score spread", test) / ScoreSpread.PARTS[0])
    # Where the noise is large, the scores are taken to be as the model was built: about 0 ± 1.
    trust = 1 / (1 + (2 * job.noise("score spread", test) / ScoreSpread.PARTS[1] / patients) ** 2)
    mean = float(np.clip(trust * total / patients, -_MOST_SPREAD, _MOST_SPREAD))
    spread = sqrt(max(pi / 2 * max(size / patients, 0) ** 2 - mean**2, 0))
    spread = float(np.clip(trust * spread + 1 - trust, _LEAST_SPREAD, _MOST_SPREAD))

    question = HorizonTables(selection=test, model=model, cuts=(0,))
    unit = question.unit(study)
    noise = job.noise("score tables", test) / unit
    # More groups mean fewer ties, and more cells that each carry noise.
    groups = int(np.clip(round(0.55 * sqrt(patients / noise)), _FEWEST_GROUPS, _MOST_GROUPS))
    quantiles = ndtri(np.linspace(0, 1, groups + 1))
    tables = job.ask(question.replace(cuts=tuple((mean + spread * quantiles[1:-1]).tolist()))) / unit
    tables[..., -1, EVENT:] = 0  # Noise alone: whoever outlasts the last horizon is censored.

    middles = mean - spread * groups * np.diff(np.exp(-(quantiles**2) / 2)) / sqrt(2 * pi)
    hazards = reference_hazards(model, np.array(prediction.horizons))

    def evaluation(landmark: float, noisy: Floats, hazard: Floats) -> Evaluation:
        def share_below(risks: Floats) -> Floats:
            return ndtr((np.log(-np.log1p(-risks) / np.maximum(hazard[:, None], 1e-300)) - mean) / spread)

        risk, thresholds = -np.expm1(-hazard[:, None] * np.exp(middles)), study.evaluation.thresholds
        return NoisyTables(landmark, prediction.horizons, noisy, noise, risk, thresholds, share_below).evaluation()

    found = Evaluation.joined(list(map(evaluation, prediction.landmarks, tables, hazards)))
    if not study.data.entry:
        return found
    return found.replace(
        estimates=tuple(row if row.value is None else row.noting(_NO_LATE_ENTRANTS) for row in found.estimates),
        decisions=tuple(row if row.value is None else row.noting(_NO_LATE_ENTRANTS) for row in found.decisions),
    )
