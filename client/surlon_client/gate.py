"""The one way out of a site. Every reply is made here, in simulation and in a hospital alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.roles import trainings
from surlon.estimation.site_figures import site_figures
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.fitted import FittedModel
from surlon.protocol import fixed_point
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.masks import Masks
from surlon.protocol.messages import Greeting, Header, Reply, Request
from surlon.questions.bounded import BoundedQuestion
from surlon.study.hashing import study_hash
from surlon_client.request_validator import Permitted, RequestValidator

_FIGURES_FOR_A_MODEL = 8


@dataclass(frozen=True)
class Admission:
    """An approved study, ready to be answered for."""

    workspace: Workspace
    sites: tuple[str, ...]
    masks: Masks | None
    shares_figures: bool = True

    def __post_init__(self) -> None:
        if self.workspace.honest_sites > (len(self.sites) if self.masks else 1):
            raise Refusal(Code.POLICY, "a share of the noise protects only under the masks of the sites that share it")


class Site(Protocol):
    """What lies behind the gate: a hospital's folder, or a simulated site's memory."""

    def offered(self, request: Request) -> None:
        """Keep a study for the operator to review."""

    def greet(self, request: Request) -> Greeting:
        """Who the site is and with whom it approved the study, or a `Refusal`."""

    def admit(self, header: Header) -> Admission:
        """The study that `header` names, or a `Refusal`."""

    def notice(self, request: Request, question: Question) -> None:
        """Learn from a question whom a run trains on, and whether these data fit the others'; if not, a `Refusal`."""

    def once(self, request: Request, answer: Callable[[], Reply]) -> Reply:
        """The reply stored under the request's number; failing that, `answer()`, stored before it is returned."""

    def count(self, request: Request, quota: int) -> None:
        """Count a question of an exact study against the quota of its kind, or raise a `Refusal`. Repeats are free."""

    def spend(
        self, header: Header, question: BoundedQuestion, draw: Callable[[], NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        """The noisy answer that the ledger holds for this step of the plan; failing that, `draw()`, charged to it."""

    def keep(self, header: Header, admission: Admission, model: Callable[[], FittedModel]) -> None:
        """Take delivery of the final model."""

    def close(self, header: Header) -> None:
        """Answer no more for this run."""

    def failed(self, error: Exception) -> None:
        """Keep the detail of an error, of which only a code leaves."""

    def record(self, request: Request | None, reply: Reply) -> None:
        """Note a reply before it leaves. `request` is None if it could not be read."""


class Gate:
    def __init__(self, site: Site, validator: RequestValidator | None = None) -> None:
        self._site, self._validator = site, validator or RequestValidator()

    def handle(self, fields: Mapping[str, object]) -> Reply:
        request = None
        try:
            request = self._validator.read(fields)
            reply = self._reply(request)
        except Exception as error:
            self._site.failed(error)
            reply = Reply(error.code if isinstance(error, Refusal) else Code.SITE_ERROR)
        self._site.record(request, reply)
        return reply

    def _reply(self, request: Request) -> Reply:
        site, header = self._site, request.header
        if header.kind == "offer":
            site.offered(request)
            return Reply(Code.OK)
        if header.kind == "greet":
            return Reply(Code.OK, *site.greet(request).pack())
        if header.kind == "close":
            site.close(header)
            return Reply(Code.OK)
        admission = site.admit(header)
        if header.kind == "question":
            permitted = self._validator.question(request, admission.workspace.study)
            site.notice(request, permitted.question)
            return site.once(request, lambda: _answer(site, request, permitted, admission))
        if header.kind == "figures":
            return _own_figures(site, self._validator, request, admission)
        site.keep(header, admission, lambda: _delivered_model(request))
        return Reply(Code.OK)


def _answer(site: Site, request: Request, permitted: Permitted, admission: Admission) -> Reply:
    question, shape, quota = permitted
    if admission.workspace.study.is_private:
        assert isinstance(question, BoundedQuestion)
        values = site.spend(request.header, question, lambda: admission.workspace.ask(question))
    else:
        site.count(request, quota)
        values = admission.workspace.ask(question)
    if values.shape != shape:
        raise ValueError(f"{type(question).__name__} gave an answer of shape {values.shape}, not {shape}")
    try:
        words = fixed_point.encode(values, question.wide, len(admission.sites))
    except Refusal as refusal:
        # This is the question's outcome like any other, and a resumed run must meet the same one.
        return Reply(refusal.code)
    if admission.masks:
        words = admission.masks.cover(words, request.binding)
    return Reply(Code.OK, blob=words.tobytes())


def _own_figures(site: Site, validator: RequestValidator, request: Request, admission: Admission) -> Reply:
    # A site's own figures carry no noise, so a private study never releases them.
    if not admission.shares_figures or admission.workspace.study.is_private:
        return Reply(Code.WITHHELD)
    asked = validator.figures(request, admission.workspace.study)
    site.count(request, _FIGURES_FOR_A_MODEL * len(trainings(admission.workspace.study)))
    figures = site_figures(admission.workspace, asked)
    return Reply(Code.WITHHELD) if figures is None else Reply(Code.OK, *figures.pack())


def _delivered_model(request: Request) -> FittedModel:
    model = request.body(FittedModel)
    if study_hash(model.study) != request.header.terms.study:
        raise Refusal(Code.POLICY, "the model belongs to another study than the approved one")
    return model
