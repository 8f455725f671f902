"""What an evaluation finds. Landmarks are the study's own, and horizons count from the landmark."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from surlon.core.bundle import Bundle

Metric = Literal[
    "auc",
    "mean_auc",
    "auprc",
    "harrell_c",
    "uno_c",
    "antolini_c",
    "brier",
    "reference_brier",
    "integrated_brier",
    "observed_risk",
    "observed_over_expected",
    "calibration_slope",
    "calibration_error",
    "scaled_brier",
    "observed_competing_risk",
    "competing_observed_over_expected",
]
DecisionMetric = Literal["net_benefit", "net_benefit_treat_all", "sensitivity", "specificity", "ppv", "npv", "flagged"]
RISK_TIERS = ("Lower risk", "Middle risk", "Higher risk")


class Figure(Bundle):
    """One figure with its 95% interval. Without a value, `note` says why."""

    landmark: float
    horizon: float | None
    """None for a figure that covers all follow-up, or all horizons."""
    metric: str
    value: float | None = None
    lower: float | None = None
    upper: float | None = None
    standard_error: float | None = None
    support: int = 0
    """The number of observations that limits precision, usually the events. It sets the degrees of freedom."""
    patients: int
    events: int
    """Events up to the horizon."""
    note: str = ""

    def noting(self, *remarks: str) -> Self:
        """A copy whose note also holds `remarks`, each once."""
        parts = (part for remark in (self.note, *remarks) for part in remark.split("; ") if part)
        return self.replace(note="; ".join(dict.fromkeys(parts)))

    def without_value(self, reason: str) -> Self:
        nothing = dict.fromkeys(("value", "lower", "upper", "standard_error"))
        return self.replace(**nothing, support=0, note=f"no estimate: {reason}")


class Estimate(Figure):
    metric: Metric


class Decision(Figure):
    """A figure of the rule that flags everyone whose predicted risk by the horizon is at least `threshold`."""

    metric: DecisionMetric
    threshold: float


class DecisionCurve(Bundle):
    """Net benefit by threshold: of acting on the model, and of treating everyone. Treating nobody has 0."""

    landmark: float
    horizon: float
    thresholds: tuple[float, ...]
    net_benefit: tuple[float, ...]
    treat_all: tuple[float, ...]


class CalibrationGroup(Bundle):
    """Patients of similar predicted risk: their mean prediction, and their observed risk by the horizon."""

    landmark: float
    horizon: float
    patients: int
    predicted: float
    observed: float
    standard_error: float
    lower: float
    upper: float
    represented: float | None = None
    """With delayed entry: the patients that it stands for, those who never entered included."""

    @property
    def weight(self) -> float:
        return self.patients if self.represented is None else self.represented


class TierCurve(Bundle):
    """The Kaplan-Meier curve of a third of the patients, by score. It stops where their follow-up does."""

    landmark: float
    tier: int
    """A position in `RISK_TIERS`."""
    patients: int
    elapsed: tuple[float, ...]
    survival: tuple[float, ...]
    """Free of the event, and of any competing one."""
    incidence: tuple[float, ...] = ()
    """With competing events: the Aalen-Johansen risk of the event."""


class Evaluation(Bundle):
    estimates: tuple[Estimate, ...] = ()
    calibration: tuple[CalibrationGroup, ...] = ()
    curves: tuple[TierCurve, ...] = ()
    decisions: tuple[Decision, ...] = ()
    decision_curves: tuple[DecisionCurve, ...] = ()
    subgroups: dict[str, "Evaluation"] = Field(default_factory=dict)
    """By a name such as `sex=F`."""

    @classmethod
    def joined(cls, parts: Sequence["Evaluation"]) -> Self:
        """Those of several landmarks or horizons as one, without their subgroups."""
        names = (name for name in cls.model_fields if name != "subgroups")
        return cls.model_validate({name: [item for part in parts for item in getattr(part, name)] for name in names})

    def find(self, metric: Metric, landmark: float, horizon: float | None = None) -> Estimate | None:
        wanted = metric, landmark, horizon
        return next((row for row in self.estimates if (row.metric, row.landmark, row.horizon) == wanted), None)

    def mean(self, metric: Metric) -> float | None:
        """The mean of `metric` over the landmarks and horizons that have an estimate.

        Rows that cover all follow-up count only for a metric that has no others.
        """
        rows = [row for row in self.estimates if row.metric == metric]
        values = [row.value for row in [row for row in rows if row.horizon] or rows if row.value is not None]
        return sum(values) / len(values) if values else None
