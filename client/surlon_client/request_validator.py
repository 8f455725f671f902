"""From a request to a question that the approved study allows, or to a refusal. No patient is looked at."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from surlon.core.bundle import parts_of
from surlon.core.errors import UserError
from surlon.data.cohort.roles import EVERYONE, Selection, hazards, is_of_the_study, tests
from surlon.estimation.site_figures import FiguresRequest
from surlon.estimation.validation import require_same_inputs
from surlon.features.question import Question
from surlon.protocol import fixed_point
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import MAX_BYTES, Request
from surlon.questions.catalogue import questions_of
from surlon.study.schema import Study


class Permitted(NamedTuple):
    question: Question
    shape: tuple[int, ...]
    """Of its answer."""
    quota: int
    """In an exact study. A private one has its plan."""


class RequestValidator:
    """What it gives follows from the request and the study alone."""

    def __init__(self) -> None:
        self._approved: tuple[Study, dict[str, type[Question]]] | None = None

    def read(self, fields: Mapping[str, object]) -> Request:
        return Request.parse(fields)

    def question(self, request: Request, study: Study) -> Permitted:
        if self._approved is None or self._approved[0] != study:
            self._approved = study, questions_of(study)
        return _permitted(request, study, self._approved[1])

    def figures(self, request: Request, study: Study) -> FiguresRequest:
        asked = request.body(FiguresRequest)
        if any(each not in (EVERYONE, *hazards(study), *tests(study)) for each in parts_of(asked, Selection)):
            raise Refusal(Code.POLICY, "the request selects patients in a way that the study does not")
        try:
            # Under --evaluate, the model was trained in another study.
            require_same_inputs(study, asked.model)
        except UserError as error:
            raise Refusal(Code.POLICY, f"the model does not fit the approved study: {error}") from error
        return asked


def _permitted(request: Request, study: Study, approved: dict[str, type[Question]]) -> Permitted:
    if (name := request.header.question) not in approved:
        raise Refusal(Code.POLICY, f"'{name}' is not among the sums that were approved for this study")
    question = request.body(approved[name])
    try:
        for selection in parts_of(question, Selection):
            _require_derived(selection, question, study)
        question.check(study)
    except ValueError as error:
        raise Refusal(Code.POLICY, f"{name} does not keep to the approved study: {error}") from error
    if fixed_point.encoded_size(math.prod(shape := question.shape(study)), question.wide) > MAX_BYTES:
        raise Refusal(Code.TOO_LARGE)
    return Permitted(question, shape, 0 if study.is_private else quota_of(question, study))


def _require_derived(selection: Selection, question: Question, study: Study) -> None:
    """A set of patients that the coordinator could choose freely would be a way to pick one."""
    if not is_of_the_study(selection, study) or (selection.batches > 1 and not question.batched):
        raise ValueError("it selects patients in a way that the study does not")


def quota_of(question: Question, study: Study) -> int:
    """For all of a study's runs together: enough for each of its models."""
    return len(hazards(study)) * question.quota(study)
