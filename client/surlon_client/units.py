"""A site whose data are plainly in another unit or coding stops before training. Milder differences only warn."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import parts_of
from surlon.core.errors import UserError
from surlon.core.spelling import column_key
from surlon.data.cohort.records import Records
from surlon.data.cohort.scale import scale_warnings
from surlon.features.moments import Comparing, FeatureSums
from surlon.features.question import Question
from surlon.features.scaling import Scaling
from surlon.features.site_profile import SiteProfile
from surlon.features.workspace import Workspace
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import Request
from surlon.questions.cox import RiskSums
from surlon.questions.gradients import Gradient
from surlon.questions.range_counts import RangeCounts
from surlon.questions.scorers import ModelScorer
from surlon.service.logs import log
from surlon.study.schema import Study
from surlon.workflows.units.doubt import Doubt
from surlon.workflows.units.magnitudes import magnitude_doubts
from surlon.workflows.units.noisy_pool import noisy_pool_doubts
from surlon.workflows.units.profiles import profile_doubts
from surlon.workflows.units.values import beyond_ranges, missing_codes
from surlon_client.gate import Site
from surlon_client.request_validator import quota_of
from surlon_client.settings import DataSet

_SPENT = (
    " Its budget is spent on the data as they are, so with corrected data it needs another name, and is charged again."
)


def require_plausible(study: Study, records: Records, data_set: DataSet, settings_file: Path) -> None:
    """Refuse to approve data that are plainly wrong on their own. Nothing has been spent or sent by then."""
    doubts = [*missing_codes(study, records), *(beyond_ranges(study, records) if study.is_private else ())]
    if doubts := _unconfirmed(doubts, data_set.confirmed):
        raise UserError(
            "\n".join([f"{data_set.path} does not fit the study, as {settings_file} reads it.", *map(str, doubts)])
        )


class UnitCheck:
    """For one study at one site. It decides afresh at each question, so a restart or a resumed run changes nothing."""

    def __init__(
        self, workspace: Workspace, data_set: DataSet, site: Site, warn: Callable[[str, Sequence[str]], None]
    ) -> None:
        """`warn` replaces the warnings on a topic, which `status` shows."""
        self._workspace, self._data_set, self._site, self._warn = workspace, data_set, site, warn
        self._doubted: set[str] = set()
        self._pool_compared = False

    def inspect(self, request: Request, question: Question) -> None:
        """Raise a `Refusal` if the pooled figures in `question` show this site's data to be plainly wrong."""
        study, records = self._workspace.study, self._workspace.records
        if isinstance(question, Comparing) and question.profiles is not None:
            # Stopping or not is one bit about the data, so it is counted like an answer.
            self._site.count(request, quota_of(question, study))
            unlike = profile_doubts(study, SiteProfile.of(study, records), question.profiles)
            self._decide([*missing_codes(study, records), *unlike])
        elif isinstance(question, RangeCounts) and question.first_total is not None:
            self._compare_magnitudes(request, question.first_total, RangeCounts.first(study, question.selection))
        elif not self._pool_compared and (gradient := next(parts_of(question, Gradient), None)):  # type: ignore[type-abstract]
            self._pool_compared = True
            self._compare_with_noisy_pool(gradient)
        elif not self._pool_compared and (scaling := _pooled_scaling(question)):
            self._pool_compared = True
            self._compare_scales(scaling)

    def _compare_magnitudes(self, request: Request, total: Floats, first: RangeCounts) -> None:
        """From the ledger's noisy answer alone. One with only a share of the noise is not safe to act on."""
        workspace = self._workspace
        if workspace.honest_sites == 1:
            own = self._site.spend(request.header, first, lambda: workspace.ask(first))
            sites = len(self._site.admit(request.header).sites)
            self._decide(magnitude_doubts(workspace.study, own, total, first.release(workspace.study).noise, sites))

    def _compare_with_noisy_pool(self, gradient: Gradient) -> None:
        try:
            doubts = _unconfirmed(noisy_pool_doubts(self._workspace, gradient), self._data_set.confirmed)
            self._tell("scales", list(map(str, doubts)))
        except Exception:
            # It reads the exact data, so not even its failure may show outside.
            log.exception("The data could not be compared with the other sites'.")

    def _compare_scales(self, scaling: Scaling) -> None:
        """For what a profile does not show: a shift, another spread, or the unit of a model that is only tested."""
        study, records = self._workspace.study, self._workspace.records
        settled = set(map(column_key, [*self._doubted, *self._data_set.confirmed]))
        # An input that the model leaves out has no gain, and is not compared.
        gain = np.where(scaling.table_gain[0] > 0, scaling.table_gain[0], np.nan)
        used = [column_key(name) not in settled and gain[at] > 0 for at, name in enumerate(study.data.numeric)]
        records = replace(records, numeric=np.where(used, records.numeric, np.nan))
        self._tell("scales", scale_warnings(study, records, scaling.table_mean, 1 / gain))

    def _decide(self, doubts: Iterable[Doubt]) -> None:
        doubts = _unconfirmed(doubts, self._data_set.confirmed)
        self._doubted = {doubt.column for doubt in doubts}
        spent = _SPENT if self._workspace.study.is_private else ""
        self._tell(
            "units", [f"The study is stopped. {doubt}{spent}" if doubt.plain else str(doubt) for doubt in doubts]
        )
        if plain := [repr(doubt.column) for doubt in doubts if doubt.plain]:
            raise Refusal(Code.IMPLAUSIBLE, f"the values of {', '.join(dict.fromkeys(plain))} are plainly wrong")

    def _tell(self, topic: str, warnings: list[str]) -> None:
        for warning in warnings:
            log.warning("%s", warning)
        self._warn(topic, warnings)


def _unconfirmed(doubts: Iterable[Doubt], confirmed: Sequence[str]) -> list[Doubt]:
    keys = set(map(column_key, confirmed))
    return [doubt for doubt in doubts if column_key(doubt.column) not in keys]


def _pooled_scaling(question: Question) -> Scaling | None:
    """The means and spreads over all sites, in the first questions that carry them finished."""
    if isinstance(question, FeatureSums):
        return question.scaling
    if isinstance(question, RiskSums) and isinstance(question.scorer, ModelScorer):
        return question.scorer.predictor.scaling
    return None
