"""From a request to a question that the approved study allows, or to a refusal. No patient is looked at."""

import math

from surlon.protocol import fixed_point
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.messages import MAX_BYTES, Request
from surlon.questions.base import Question
from surlon.questions.catalogue import QUESTIONS
from surlon.questions.private import PrivateQuestion
from surlon.study.schema import Study


class Screen:
    """It remembers the last question that it let through, so simulated sites that share one read each only once."""

    def __init__(self) -> None:
        self._last: tuple[object, Question] | None = None

    def permitted(self, request: Request, study: Study) -> Question:
        asked = request.header.question, request.description, request.blob, study
        if self._last is None or self._last[0] != asked:
            self._last = asked, _permitted(request, study)
        return self._last[1]


def _permitted(request: Request, study: Study) -> Question:
    name = request.header.question
    if name not in QUESTIONS:
        raise Refusal(Code.POLICY, f"'{name}' is not in the catalogue of questions")
    # Not left to `applies_to`, which any question may override.
    if study.is_private and not issubclass(QUESTIONS[name], PrivateQuestion):
        raise Refusal(Code.POLICY, f"{name} has no bound on one patient's effect, and the study is private")
    if not QUESTIONS[name].applies_to(study):
        raise Refusal(Code.POLICY, f"{name} is not among the sums that were approved for this study")
    question = request.body(QUESTIONS[name])
    try:
        question.check(study)
    except ValueError as error:
        raise Refusal(Code.POLICY, f"{name} does not keep to the approved study: {error}") from error
    if fixed_point.encoded_size(math.prod(question.shape(study)), question.wide) > MAX_BYTES:
        raise Refusal(Code.TOO_LARGE)
    return question
