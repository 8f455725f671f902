"""One of each bounded question."""

import numpy as np

from privacy.made_up import baseline_of
from surlon.data.cohort.roles import EVERYONE, Selection
from surlon.features.scaling import lacks_range
from surlon.models.fitted import FittedModel
from surlon.models.optimisers import ElasticNet, StepRule
from surlon.questions.bounded import blank_predictor
from surlon.questions.clipped_moments import ClippedMoments
from surlon.questions.follow_up import CountCohort, LifeTable
from surlon.questions.gradients import LinearGradient, LocalSteps, NetworkGradient
from surlon.questions.horizon_tables import HorizonTables, ScoreSpread
from surlon.questions.plan import plan_of
from surlon.questions.range_counts import RangeCounts
from surlon.questions.residuals import HazardResiduals

TRAIN, TEST = Selection(role="train"), Selection(role="test")


def questions(study, seed=0, wildness=1.0):
    """One of each, with weights that a coordinator is free to choose."""
    random, blank = np.random.default_rng(seed), blank_predictor(study)

    def like(array):
        return (wildness * random.normal(size=array.shape)).astype(array.dtype)

    predictor = blank.replace(linear=like(blank.linear) / 10, network=like(blank.network))
    log_hazard = random.normal(size=plan_of(study).blank_hazard().log_hazard.shape) - 2
    model = FittedModel(study=study, predictor=predictor, baseline=baseline_of(study, log_hazard))
    linear = LinearGradient(
        selection=TRAIN,
        purpose="relevance",
        scaling=blank.scaling,
        scale=like(blank.linear),
        coefficients=like(blank.linear) / 10,
        log_hazard=log_hazard,
    )
    nothing = np.zeros(linear.shape(study))
    rule = StepRule(normaliser=1, rate=1, penalty=ElasticNet(l1=nothing, l2=nothing), adaptive=False)
    group = random.integers(-1, 4, len(blank.linear))
    lacking = lacks_range(study).sum()
    low, high = np.sort(wildness * random.normal(size=(2, lacking)), axis=0)
    ranges = RangeCounts(selection=TRAIN, mode=(seed + np.arange(lacking)) % 3, low=low, high=high)
    if study.data.has_competing:
        model = model.with_competing(model)
    of_a_cause = [
        LifeTable(selection=TRAIN),
        linear,
        LocalSteps(selection=TRAIN, gradient=linear.replace(purpose="linear score"), rule=rule),
        NetworkGradient(selection=TRAIN, predictor=predictor, log_hazard=log_hazard, dropout_seed=3),
        HazardResiduals(selection=TRAIN, predictor=predictor, log_hazard=log_hazard),
    ]
    return [
        *[ranges] * bool(lacking),
        CountCohort(selection=EVERYONE),
        ClippedMoments(selection=TRAIN, centre=like(blank.linear), gain=like(blank.linear), group=group),
        *of_a_cause,
        *map(_of_the_competing_event, of_a_cause if study.data.has_competing else ()),
        ScoreSpread(selection=TEST, model=model),
        HorizonTables(selection=TEST, model=model, cuts=(-1, 0, 1)),
    ]


def _of_the_competing_event(question):
    inner = {"gradient": _of_the_competing_event(question.gradient)} if isinstance(question, LocalSteps) else {}
    return question.replace(selection=TRAIN.replace(cause="competing"), **inner)
