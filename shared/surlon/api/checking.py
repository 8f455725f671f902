"""A check of a study's data, which can write its own page."""

from os import PathLike
from pathlib import Path

from surlon.core.terminal import Watcher, unwatched
from surlon.data.study_file import StudySource
from surlon.data.tables.reading import TableSource
from surlon.study.local import LocalColumns
from surlon.workflows.check import CheckedData, check_data


class DataCheck(CheckedData):
    def write(self, folder: "str | PathLike[str]") -> list[Path]:
        """Write the page, its pictures and the scans' quality into `folder`. Only their owner can read the files."""
        from surlon.reports.check_page import write_check

        return write_check(self, Path(folder))


def check(
    study: StudySource,
    data: "TableSource | None" = None,
    *,
    local: LocalColumns | None = None,
    watch: Watcher = unwatched,
) -> DataCheck:
    """Read everything, find every problem in one pass, and summarise the cohort.

    Args:
        study: A study, its file, or a mapping of the same shape.
        data: A data frame or a path, in place of `[data] path`.
        local: How this table's names, codes and units differ from the study's.
        watch: Told how far the reading has come.

    Returns:
        The `problems`, which are not raised, with `notes` and summary `tables`. With scans, `scan_quality` is a data
        frame of each one's measures and verdict.

    Examples:
        >>> surlon.check(study, visits).problems
        ()
    """
    return DataCheck(**vars(check_data(study, data, local=local, watch=watch)))
