"""The closed list of questions. A site answers nothing else."""

from importlib import import_module
from inspect import isabstract
from pkgutil import iter_modules

import surlon.questions
from surlon.questions.base import Question


def _discover() -> dict[str, type[Question]]:
    found = {}
    for module in iter_modules(surlon.questions.__path__, "surlon.questions."):
        if module.name != __name__:
            for name, value in vars(import_module(module.name)).items():
                if isinstance(value, type) and issubclass(value, Question) and not isabstract(value):
                    found[name] = value
    return found


QUESTIONS = _discover()
"""Every concrete question defined in this package, by class name."""
