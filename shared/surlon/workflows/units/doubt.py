"""What a check of units finds. It holds the site's own figures, so it stays at the site."""

from dataclasses import dataclass

from surlon.study.schema import Study


@dataclass(frozen=True)
class Doubt:
    column: str
    """The study's name for it."""
    finding: str
    remedy: str
    """The line of site.toml that would mend it."""
    plain: bool
    """Whether it is too large for a difference between patients. Such a doubt stops a study."""

    def __str__(self) -> str:
        return (
            f"{self.finding} If this site's table is at fault, correct it or set {self.remedy} in site.toml, and "
            f'approve the study again. If the column is right, add "{self.column}" to `confirmed` there.'
        )


def scale_remedy(column: str) -> str:
    return f'`scale = {{ "{column}" = FACTOR }}`'


def time_column(study: Study) -> str:
    """The one that `confirmed` names for follow-up."""
    return study.data.time or study.data.stop or study.data.visit_time or "time"
