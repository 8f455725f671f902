"""Who gives an approval, and until when it holds."""

import os
import pwd
import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta

from surlon.core.errors import UserError
from surlon.core.spelling import quoted

Expiry = datetime | date | timedelta | str

_DURATION = re.compile(r"(\d+) *(s|h|d|w|seconds?|hours?|days?|weeks?)")
_UNITS = {"s": "seconds", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST_NAME = 200


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def account() -> str:
    """The name of the account that runs this process. In a container it may have only a number."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def approver_named(given: str | None) -> str:
    name = account() if given is None else given.strip()
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise UserError(f"--approver must be a name on one line, of at most {_LONGEST_NAME} characters.")
    return name


def end_of_term(given: Expiry | None, longest_days: int | None) -> datetime | None:
    """When an approval that is given now expires. By default it has the longest term that the policy allows."""
    start = now()
    latest = None if longest_days is None else start + timedelta(days=longest_days)
    if given is None:
        return latest
    try:
        end = _moment(_parsed(given) if isinstance(given, str) else given, start)
    except (ValueError, OverflowError) as error:
        raise UserError(
            f"--expires: {quoted(str(given))} is neither a date such as {start.year + 1}-12-31 nor a duration such as "
            "12h, 90d or 26w."
        ) from error
    if end <= start:
        raise UserError(f"--expires: {shown(end)} has passed. Give a later date, or a duration such as 90d.")
    if latest and end > latest:
        raise UserError(
            f"--expires: the policy's max_approval_days is {longest_days}, so this approval must end by "
            f"{shown(latest)}. Give an earlier date, or leave the option out."
        )
    return end


def shown(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}"


def _parsed(text: str) -> datetime | date | timedelta:
    if duration := _DURATION.fullmatch(text.strip().lower()):
        return timedelta(**{_UNITS[duration[2][0]]: int(duration[1])})
    with suppress(ValueError):
        return date.fromisoformat(text.strip())
    return datetime.fromisoformat(text.strip())


def _moment(given: datetime | date | timedelta, start: datetime) -> datetime:
    """A date counts to its end. Without a time zone, the machine's is meant."""
    if isinstance(given, timedelta):
        return start + given
    return (given if isinstance(given, datetime) else datetime.combine(given, time(23, 59, 59))).astimezone(UTC)
