"""The gradients of a private study: one clipped vector a patient, for all of their visits and landmarks."""

from abc import abstractmethod
from collections.abc import Iterator
from math import ceil
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from torch import Tensor

from surlon.bundle import Array, Bundle
from surlon.cohort.records import Records
from surlon.cohort.roles import Selection
from surlon.models.batches import floats_per_visit, make_batch
from surlon.models.devices import chunk_floats, may_keep
from surlon.models.fitted import FittedModel
from surlon.models.kinds import kind_of
from surlon.models.optimisers import Adam, ElasticNet
from surlon.models.predictor import Predictor
from surlon.models.scaling import Scaling
from surlon.privacy.accounting import Release
from surlon.privacy.gradients import PatientLoss, Patients, alike
from surlon.privacy.losses import Exposure, HasPatientLoss, cox_residuals
from surlon.privacy.noise import clipped_sum, poisson_sample
from surlon.privacy.plan import Stage, plan_of
from surlon.privacy.public import baseline_of, blank_log_hazard, blank_predictor, public_scaling
from surlon.questions.private import Floats, PrivateQuestion, require_form, unpadded_cohorts
from surlon.questions.scorers import ModelScorer
from surlon.questions.site_inputs import row_features, rows_of
from surlon.questions.workspace import Workspace
from surlon.study.schema import Study

SHIFT_SCALE = 0.25
"""A baseline's coordinates count this much in the linear score's gradient, so that they take little of its norm."""
_LARGEST = 1e3
"""Far past any real feature or coefficient. Larger ones could blow rounding up until one patient moves the others."""


class _Cohort(NamedTuple):
    """The selected patients who reach a landmark."""

    patients: NDArray[np.int64]
    in_cohort: NDArray[np.bool_]
    exposure: Exposure
    """(patients, landmarks, pieces), zero outside the cohort."""


def _cohort(site: Workspace, selection: Selection) -> _Cohort:
    def build() -> _Cohort:
        patients = np.flatnonzero(site.cohort(selection).any(axis=1))
        (time, event), in_cohort = site.records.outcome, site.at_risk[patients]
        elapsed = np.where(in_cohort, time[patients, None] - site.study.prediction.starts, 0)
        return _Cohort(patients, in_cohort, Exposure.of(elapsed, event[patients, None], plan_of(site.study).pieces))

    return site.keep(("private cohort", selection), None, build)


def _features(site: Workspace, selection: Selection, scaling: Scaling, scale: Floats) -> Tensor:
    """(patients, landmarks, features whose scale is not 0), scaled, and zero outside the cohort."""

    def build() -> Tensor:
        cohort, used = _cohort(site, selection), np.flatnonzero(scale)
        dense = torch.zeros(*cohort.in_cohort.shape, len(used), dtype=torch.float64)
        if dense.numel():
            rows = rows_of(site).number[cohort.patients][cohort.in_cohort]
            features = row_features(site, scaling).cpu().numpy()[np.ix_(rows, used)]
            dense[torch.from_numpy(cohort.in_cohort)] = torch.from_numpy(features * scale[used]).clamp(
                -_LARGEST, _LARGEST
            )
        return dense

    return site.keep("private features", (selection, scaling.contents(), scale.tobytes()), build)


class Gradient(PrivateQuestion):
    """A gradient in some weights, and then in a shift of each of the baseline's pieces."""

    log_hazard: Array
    """(landmarks, pieces)"""

    @property
    @abstractmethod
    def weights(self) -> Floats: ...

    @abstractmethod
    def moved(self, change: Floats) -> Self:
        """The same question, at its weights and baseline plus `change`."""

    def check(self, study: Study) -> None:
        super().check(study)
        require_form("baseline", self.log_hazard, blank_log_hazard(study))

    def shape(self, study: Study) -> tuple[int, ...]:
        return (len(self.weights) + len(plan_of(study).pieces) - 1,)


class PrivateLinearGradient(Gradient):
    reveals: ClassVar[str] = "the gradient of the loss in the linear score's weights, clipped for each patient"

    purpose: Literal["relevance", "linear score"]
    scaling: Scaling
    scale: Array
    """(features,) a weight is its scale times its coefficient, so the scale says where the clipped norm is spent."""
    coefficients: Array

    @property
    def stage(self) -> Stage:
        return self.purpose

    @property
    def weights(self) -> Floats:
        return self.coefficients

    def moved(self, change: Floats) -> Self:
        step, shift = np.split(change, [len(self.coefficients)])
        return self.replace(coefficients=self.coefficients + step, log_hazard=self.log_hazard + SHIFT_SCALE * shift)

    def check(self, study: Study) -> None:
        super().check(study)
        blank = public_scaling(study)
        given = self.scaling, self.scale, self.coefficients
        require_form("linear score", given, (blank, blank.feature_mean, blank.feature_mean))

    def per_patient(self, site: Workspace) -> list[Tensor]:
        """(patients, used features) and (patients, pieces): each landmark's residual times its features."""
        features, exposure = (
            _features(site, self.selection, self.scaling, self.scale),
            _cohort(site, self.selection).exposure,
        )
        # Not a matrix product, whose rounding depends on a patient's place among the others.
        score = (features * torch.tensor(self.coefficients[self.scale != 0]).clamp(-_LARGEST, _LARGEST)).sum(2)
        residuals = cox_residuals(score, torch.tensor(self.log_hazard), exposure) / features.shape[1]
        return [(residuals.sum(2, keepdim=True) * features).sum(1), SHIFT_SCALE * residuals.sum(1)]

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        used = np.append(self.scale != 0, np.ones(self.log_hazard.shape[1], bool))
        total[used] = clipped_sum(self.per_patient(site), release.sensitivity)
        return total


class _Prepared:
    """A model's view of the selected patients, in chunks that are kept while an allowance of memory lasts."""

    def __init__(self, site: Workspace, selection: Selection, predictor: Predictor, log_hazard: Floats) -> None:
        self._site, self._scaling, self._log_hazard = site, predictor.scaling, log_hazard
        self.cohort = cohort = _cohort(site, selection)
        self.linear = _features(site, selection, predictor.scaling, predictor.linear).sum(2)
        self._visible = rows_of(site).visible[cohort.patients]
        visits, first = self._visible.max(axis=1), site.records.offsets[cohort.patients]
        scans_before = np.append(0, np.cumsum(site.records.scan_index >= 0))
        floats = 2 * chunk_floats(site.device)  # A pass under vmap has a high fixed cost.
        weights = 0 if predictor.network is None else len(predictor.network)
        self._groups: list[tuple[NDArray[np.int64], int, int]] = []
        for same, visits_each, scans_each in alike(visits, scans_before[first + visits] - scans_before[first]):
            each = visits_each * floats_per_visit(site.study) + 2 * weights
            parts = np.array_split(same, min(ceil(len(same) * each / floats), len(same)))
            self._groups += [(part, visits_each, scans_each) for part in parts]
        self._kept: dict[int, Patients] = {}

    def sample(self, network: torch.nn.Module, chosen: NDArray[np.bool_]) -> Iterator[tuple[NDArray, Patients]]:
        """The `chosen` patients' positions in the cohort, and their tensors."""
        for index, (group, visits, scans) in enumerate(self._groups):
            if not (drawn := chosen[group]).any():
                continue
            if (patients := self._kept.get(index)) is None:
                patients = self._build(network, group, visits, scans)
                if may_keep(self, patients.batch.patches.numel() + patients.batch.table.numel(), self._site.device):
                    self._kept[index] = patients
            yield group[drawn], patients if drawn.all() else patients.take(torch.from_numpy(np.flatnonzero(drawn)))

    def _build(self, network: torch.nn.Module, group: NDArray[np.int64], visits: int, scans: int) -> Patients:
        site, visible = self._site, self._visible[group]
        history = site.records.take(self.cohort.patients[group], visible.max(axis=1))
        at = np.broadcast_to(site.study.prediction.starts, visible.shape)
        batch = make_batch(site.study, self._scaling, history, at, visible, site.device)
        if isinstance(network, HasPatientLoss):
            targets = network.patient_targets(site.study, baseline_of(site.study, self._log_hazard), *history.outcome)
        else:
            targets = tuple(part[group] for part in self.cohort.exposure)
        in_cohort = torch.from_numpy(self.cohort.in_cohort[group])
        return Patients.of(batch, visits, scans, (self.linear[group], in_cohort, *targets))


class PrivateNetworkGradient(Gradient):
    reveals: ClassVar[str] = (
        "the gradient of the loss in the network's weights, clipped for each patient of a secret random sample"
    )

    predictor: Predictor
    dropout_seed: int | None = Field(None, ge=0, lt=2**64)

    @property
    def stage(self) -> Stage:
        return "network"

    @property
    def weights(self) -> Floats:
        assert self.predictor.network is not None
        return self.predictor.network

    def moved(self, change: Floats) -> Self:
        step, shift = np.split(change, [len(self.weights)])
        return self.replace(
            predictor=self.predictor.replace(network=(self.weights + step).astype(np.float32)),
            log_hazard=self.log_hazard + shift,
            dropout_seed=None if self.dropout_seed is None else self.dropout_seed + 1,
        )

    def check(self, study: Study) -> None:
        super().check(study)
        require_form("model", self.predictor, blank_predictor(study))

    def per_patient(self, site: Workspace, rate: float) -> Iterator[tuple[NDArray, list[Tensor]]]:
        """A Poisson sample, a chunk at a time: positions among the selected patients, and a gradient for each."""
        predictor, scorer = self.predictor, ModelScorer(predictor=self.predictor)
        scorer.parameters(site, 0)
        network = scorer.network(site)
        targets = self.log_hazard.tobytes() if isinstance(network, HasPatientLoss) else None
        prepared = site.keep(
            "private chunks",
            (self.selection, predictor.scaling.contents(), predictor.linear.tobytes(), targets),
            lambda: _Prepared(site, self.selection, predictor, self.log_hazard),
        )
        log_hazard = torch.tensor(self.log_hazard, dtype=torch.float32, device=site.device)
        loss = PatientLoss(network, log_hazard, self.dropout_seed)
        for positions, patients in prepared.sample(network, poisson_sample(len(prepared.cohort.patients), rate)):
            yield positions, loss.gradients(patients)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        total = np.zeros(self.shape(site.study))
        for _, gradients in self.per_patient(site, release.sample_rate):
            total += clipped_sum(gradients, release.sensitivity)
        return total


class Descent(Bundle):
    """How a noisy sum of gradients becomes a step. It sees nothing else of the data, so it costs no privacy."""

    normaliser: PositiveFloat
    """What the sum is divided by."""
    rate: PositiveFloat
    penalty: ElasticNet
    """On the weights, and then on the baseline's shift."""
    adaptive: bool
    """Adam, or else plain gradient descent."""

    def step(self, state: Adam, total: Floats) -> Adam:
        if self.adaptive:
            return state.step(total / self.normaliser, self.rate, self.penalty)
        weights = self.penalty.shrink(state.weights - self.rate * total / self.normaliser, self.rate)
        return state.replace(weights=weights, steps=state.steps + 1)


def starting_state(gradient: Gradient) -> Adam:
    return Adam.start(np.append(gradient.weights, np.zeros(gradient.log_hazard.shape[1])).astype(np.float64))


class PrivateLocalUpdate(PrivateQuestion):
    """The change in the weights after the plan's number of local steps, each with noise of its own."""

    reveals: ClassVar[str] = "how the model's weights changed in a few noisy steps on the site's patients"

    gradient: Annotated[PrivateLinearGradient | PrivateNetworkGradient, Field(union_mode="left_to_right")]
    descent: Descent

    @property
    def stage(self) -> Stage:
        return self.gradient.stage

    def check(self, study: Study) -> None:
        super().check(study)
        self.gradient.check(study)
        if self.gradient.selection != self.selection:
            raise ValueError("it names two sets of patients")
        blank = np.zeros(self.shape(study))
        require_form("penalty", self.descent.penalty, ElasticNet(l1=blank, l2=blank))

    def shape(self, study: Study) -> tuple[int, ...]:
        return self.gradient.shape(study)

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        """Of the first step. Each later one is the same sum at other weights."""
        return self.gradient.before_noise(site, release)

    def noisy(self, site: Workspace, release: Release) -> Floats:
        training = site.study.training
        pull = training.proximal_mu * self.descent.rate if training.strategy == "fedprox" else 0
        state = start = starting_state(self.gradient)
        gradient = self.gradient
        for _ in range(release.steps_in_answer):
            before, state = state, self.descent.step(state, gradient.noisy(site, release))
            state = state.replace(weights=start.weights + (state.weights - start.weights) / (1 + pull))
            gradient = gradient.moved(state.weights - before.weights)
        return state.weights - start.weights


class PrivateResiduals(PrivateQuestion):
    """(landmarks, pieces) expected less observed events, which is zero at Breslow's estimate of the baseline."""

    reveals: ClassVar[str] = "how far the model's expected events are from the observed ones, in a few long intervals"

    predictor: Predictor
    log_hazard: Array

    @property
    def stage(self) -> Stage:
        return "baseline"

    def check(self, study: Study) -> None:
        super().check(study)
        blank = blank_predictor(study)
        blank = blank.replace(network=None) if self.predictor.network is None else blank
        require_form("model", (self.predictor, self.log_hazard), (blank, blank_log_hazard(study)))

    def shape(self, study: Study) -> tuple[int, ...]:
        return blank_log_hazard(study).shape

    def before_noise(self, site: Workspace, release: Release) -> Floats:
        cohort, hazards = _cohort(site, self.selection), np.zeros((len(site.records), *self.log_hazard.shape))
        for landmark, patients, history in unpadded_cohorts(site, self.selection):
            hazards[patients, landmark] = self._hazards(site, landmark, history)
        residuals = cohort.exposure.share * torch.from_numpy(hazards[cohort.patients]) - cohort.exposure.event
        return clipped_sum([residuals.flatten(1)], release.sensitivity).reshape(self.log_hazard.shape)

    def _hazards(self, site: Workspace, landmark: int, history: Records) -> Floats:
        """(patients, pieces) what the model expects of a patient who is at risk for the whole piece."""
        study, start = site.study, site.study.prediction.starts[landmark]
        if self.predictor.network is None or not kind_of(study).mixture:
            score = self.predictor.scores(study, history, np.full(len(history), start), site.device)
            return np.exp(self.log_hazard[landmark] + score[:, None])
        model = FittedModel(study=study, predictor=self.predictor, baseline=baseline_of(study, self.log_hazard))
        survival = model.forecast(history, start, site.device).survival(np.array(plan_of(study).pieces))
        return -np.diff(np.log(np.maximum(survival, np.finfo(np.float64).tiny)))
