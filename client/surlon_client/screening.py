"""From a request to a question that the approved study allows, or to a refusal. No patient is looked at."""

import math

from surlon.core.bundle import parts_of
from surlon.data.cohort.roles import Selection, hazards, is_of_the_study
from surlon.features.question import Question
from surlon.protocol import fixed_point
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import MAX_BYTES, Request
from surlon.questions.catalogue import questions_of
from surlon.study.schema import Study


class Screen:
    """It remembers the last question that it let through, so simulated sites that share one read each only once."""

    def __init__(self) -> None:
        self._last: tuple[object, Question] | None = None
        self._approved: tuple[Study, dict[str, type[Question]]] | None = None

    def permitted(self, request: Request, study: Study) -> Question:
        asked = request.header.question, request.description, request.blob, study
        if self._last is None or self._last[0] != asked:
            if self._approved is None or self._approved[0] != study:
                self._approved = study, questions_of(study)
            self._last = asked, _permitted(request, study, self._approved[1])
        return self._last[1]


def _permitted(request: Request, study: Study, approved: dict[str, type[Question]]) -> Question:
    if (name := request.header.question) not in approved:
        raise Refusal(Code.POLICY, f"'{name}' is not among the sums that were approved for this study")
    question = request.body(approved[name])
    try:
        for selection in parts_of(question, Selection):
            _require_derived(selection, question, study)
        question.check(study)
    except ValueError as error:
        raise Refusal(Code.POLICY, f"{name} does not keep to the approved study: {error}") from error
    if fixed_point.encoded_size(math.prod(question.shape(study)), question.wide) > MAX_BYTES:
        raise Refusal(Code.TOO_LARGE)
    return question


def _require_derived(selection: Selection, question: Question, study: Study) -> None:
    """A set of patients that the coordinator could choose freely would be a way to pick one."""
    if not is_of_the_study(selection, study) or (selection.batches > 1 and not question.batched):
        raise ValueError("it selects patients in a way that the study does not")


def quota_of(question: Question, study: Study) -> int:
    """For all of a study's runs together: enough for each of its models."""
    return len(hazards(study)) * question.quota(study)
