"""model_card.md: what TRIPOD+AI asks of a report, as far as a run knows it."""

import re
from pathlib import Path

from surlon.core.wording import in_words
from surlon.features.table import column_names
from surlon.reports.content import Cell, RunSummary
from surlon.reports.figures import figure_names
from surlon.reports.sections import Contents, terms, who_was_tested
from surlon.reports.templates import templates

# What could begin markup anywhere, a link that makes itself, or a list or rule at the start of a line.
_MARKUP = re.compile(r"[\\`*\[\]<>|~#&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]", re.I)
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")


def as_text(value: object) -> str:
    """One line that Markdown shows as it is."""
    if isinstance(value, Cell):
        detail = f"; {value.detail}" if "(" in value.text else f" ({value.detail})"
        value = value.text + detail * bool(value.detail)
    text = f"{value:g}" if isinstance(value, float) else str(value)
    line = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", line))


def write_model_card(summary: RunSummary, path: Path, contents: Contents | None = None) -> None:
    environment = templates(finalize=as_text)
    environment.filters["words"] = lambda items: in_words(f"{x:g}" if isinstance(x, float) else x for x in items)
    study, (sections, verdict) = summary.study, contents or Contents.of(summary)
    card = environment.get_template("model_card.md").render(
        run=summary,
        study=study,
        data=study.data,
        trained=summary.tested_on is None,
        terms=terms(study),
        tested=who_was_tested(summary),
        verdict=verdict,
        parts=list(zip(sections, figure_names(sections), strict=True)),
        columns=len(column_names(study)),
    )
    path.write_text(re.sub(r"(?<=\n\n)\n+|(?<= ) +", "", card).strip() + "\n", encoding="utf-8")
