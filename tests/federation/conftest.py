import pytest

from federation.toy import Scaled, WideScaled
from surlon.questions.catalogue import QUESTIONS


@pytest.fixture
def toy_questions(monkeypatch):
    for question in (Scaled, WideScaled):
        monkeypatch.setitem(QUESTIONS, question.__name__, question)
