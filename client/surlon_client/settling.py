"""`site settle`: telling a restored site what it spent between its backup and the loss of its folder."""

import filecmp
import math
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

from surlon.core.errors import UserError
from surlon.service.database import databases_in
from surlon_client import term
from surlon_client.audit import Entry, entries_in, line_hash, link_of
from surlon_client.exclusions import Exclusions
from surlon_client.folder import Confirm, SiteFolder
from surlon_client.journal import in_order, update_journal
from surlon_client.ledger import UNSETTLED, Ledger
from surlon_client.spending import Cost, Spending, spending_in, spending_of
from surlon_client.store import Store

_STATED = "spent after a backup, as the operator stated"


def settle_ledger(
    path: Path | str,
    confirm: Confirm,
    *,
    audit_log: Path | str | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
) -> bool:
    """Tell a site that was restored without its ledger what it spent after the backup, if `confirm` agrees.

    Args:
        path: The site's folder.
        confirm: Gets what would be charged, and says whether that is all.
        audit_log: The site's audit log as a log server has it, from the backup to the loss of the folder.
        epsilon: Without a log, the sum of ε over the private studies that had their first question in that time.
            0 says that no private study had any question.
        delta: The sum of their δ.

    Returns:
        Whether the ledger was settled.

    Examples:
        >>> settle_ledger("site", lambda text: input(text) == "yes", audit_log="shipped.jsonl")  # doctest: +SKIP
    """
    folder = SiteFolder.existing(path)
    if (audit_log is None) == (epsilon is None) or (audit_log is not None and delta is not None):
        raise UserError("Give either --audit-log, or --epsilon with --delta.")
    with databases_in(folder.state), closing(Ledger(folder.ledger)) as ledger:
        if not ledger.is_in_doubt():
            raise UserError(f"{folder.ledger} lacks nothing, so there is nothing to settle.")
        own = list(entries_in(folder.audit.path))
        shipped = [] if audit_log is None else _shipped(folder, own, Path(audit_log))
        entries, charges = in_order(own, shipped), ledger.charges()
        spending = spending_of(entries)
        if epsilon is None:
            lines = [f"The last charge, noisy answer or decision in {audit_log} is of {_last_before_restore(shipped)}."]
        else:
            lines = _state(spending, epsilon, delta, {each.study for each in charges if each.answered < each.planned})
        firm = {each.study for each in charges if each.planned or not each.presumed}
        new = [cost for study, cost in spending.costs.items() if study not in firm]
        lines += [f"To be charged: ε = {cost.epsilon:g}, δ = {cost.delta:g} for {cost.name!r}" for cost in new]
        lines.append(f"Nothing{' else' if new else ''} was spent. If that is untrue, patients lose their guarantee.")
        if unlisted := unlisted_exclusions(Exclusions.at(folder.exclusions), shipped):
            lines.append(f"The exclusions of {', '.join(unlisted)} are lost. Exclude those patients again.")
        if not confirm("\n".join(lines)):
            return False
        update_journal(folder)
        _record(folder, spending, end_approvals(folder, withdrawn_studies(entries)))
        ledger.settle(spending)
    update_journal(folder, done=True)
    return True


def doubts(folder: SiteFolder) -> Iterator[str]:
    """What the operator must know of a ledger that has lost something."""
    with closing(Ledger(folder.ledger)) as ledger:
        if since := ledger.unsettled_since():
            yield f"WARNING: no private study is answered or approved, because {UNSETTLED.format(since=since)}"
        for charge in ledger.charges():
            study = f"The private study {charge.name!r} ({charge.study[:12]})"
            if charge.presumed:
                yield (
                    f"{study} could spend after the backup, so it counts as spent, and gets no more answers. If it had "
                    "no question since, `surlon site settle` frees it."
                )
            elif charge.lost and charge.name != _STATED:
                yield f"{study} has had answers that the ledger lacks, so it gets no more. Its charge stays."


def last_decisions(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Each study's latest approval or withdrawal."""
    return {entry["study"]: entry for entry in entries if entry["event"] in ("approved", "withdrawn")}


def withdrawn_studies(entries: Iterable[Entry]) -> set[str]:
    return {study for study, entry in last_decisions(entries).items() if entry["event"] == "withdrawn"}


def unlisted_exclusions(exclusions: Exclusions, entries: Iterable[Entry]) -> list[str]:
    """When each exclusion was made that is among the entries and not in the list. An entry cannot say of whom."""
    excluded = (entry for entry in entries if entry["event"] == "excluded")
    return [_shown(entry["time"]) for entry in excluded if entry["exclusion"] not in exclusions.ids]


def end_approvals(folder: SiteFolder, studies: Collection[str]) -> list[str]:
    """Returns those of the studies that were in force."""
    with closing(Store(folder.database)) as store:
        ended = [approval.study for approval in store.approvals() if approval.study in studies]
        for study in ended:
            shutil.rmtree(folder.snapshot(study), ignore_errors=True)
            store.withdraw(study)
    return ended


def _state(spending: Spending, epsilon: float, delta: float | None, unfinished: set[str]) -> list[str]:
    if not (math.isfinite(epsilon) and epsilon >= 0 and 0 <= (delta or 0) < 1):
        raise UserError("--epsilon must be 0 or more, and --delta from 0 to under 1.")
    if bool(epsilon) != bool(delta):
        raise UserError("Give --delta, the sum of those studies' δ, if and only if --epsilon is over 0.")
    if not epsilon:
        return ["No private study had any question after the backup, not even one that had been charged before it."]
    cost = Cost(secrets.token_hex(32), _STATED, epsilon, delta or 0, term.now().isoformat(timespec="seconds"))
    spending.costs[cost.study] = cost
    spending.closed |= unfinished
    return [f"Private studies that were unfinished at the backup, and get no more answers: {len(unfinished)}."]


def _shipped(folder: SiteFolder, own: list[Entry], log: Path) -> list[Entry]:
    """Its lines must follow on from the backup's without a gap. They fork where the restored site's begin."""
    if not log.is_file():
        raise UserError(f"--audit-log: there is no file {log}.")
    if filecmp.cmp(log, folder.audit.path, shallow=False):
        raise UserError(
            f"{log} is the restored site's own log, which lacks the lost lines. Give your log server's copy. "
            "If nothing happened after the backup, give --epsilon 0."
        )
    since = spending_of(own).in_doubt_since
    head = next((each["backup_head"] for each in own if each.get("backup_time", "") == since), None)
    seen = set[str]()
    with log.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if seen and (previous := link_of(line)) and previous not in seen:
                raise UserError(f"{log}, line {number}: lines before it are missing or changed. Give a whole copy.")
            if seen or line_hash(line) == head:
                seen.add(line_hash(line))
    if not seen:
        raise UserError(
            f"{log} lacks the last line of the backup's audit log, so it is another site's, or begins too late, or its "
            "lines were rewritten. Give this site's lines as they were written, or else give --epsilon."
        )
    return list(entries_in(log))


def _last_before_restore(shipped: list[Entry]) -> str:
    return _shown(max(entry["time"] for entry in shipped if entry["event"] != "restored"))


def _shown(time: str) -> str:
    return term.shown(datetime.fromisoformat(time))


def _record(folder: SiteFolder, spending: Spending, ended: list[str]) -> None:
    """The site's own log takes on what was learned, so that it can check the ledger as before."""
    noted = spending_in(folder.audit.path)
    for study, cost in spending.costs.items():
        if study not in noted.costs:
            folder.audit.append("charged", **{key: value for key, value in asdict(cost).items() if key != "time"})
        if spending.given(study) > noted.given(study):
            folder.audit.append("noised", study=study, answers=spending.given(study))
    for study in ended:
        folder.audit.append("withdrawn", study=study, account=term.account())
    folder.audit.append("settled", closed=sorted(spending.closed), account=term.account())
