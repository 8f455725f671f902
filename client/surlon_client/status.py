"""`site status`: what the operator needs to see at a glance."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from surlon.core.errors import UserError
from surlon.core.files import is_locked
from surlon.service.health import backup_in_words
from surlon.service.monitoring import Endpoints, Report, report_of
from surlon.service.tls import authority_expiry
from surlon_client.audit import entries_in
from surlon_client.erasure import unfinished_mark
from surlon_client.exclusions import Exclusions
from surlon_client.folder import SiteFolder
from surlon_client.integrity import require_intact
from surlon_client.ledger import Ledger
from surlon_client.notices import notices, unfinished
from surlon_client.offers import open_offers
from surlon_client.settling import doubts
from surlon_client.store import Store


def site_status(path: Path | str) -> str:
    """The state of a site's node, its privacy budget and its studies.

    Args:
        path: The site's folder.

    Returns:
        The text that `surlon site status` prints.

    Examples:
        >>> from pathlib import Path
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> print(site_status("site"))  # doctest: +ELLIPSIS
        Site: St Mary, keys ...
        No study is approved.
    """
    folder = SiteFolder.existing(path)
    parts = _identity, _node, _audit, _budget, doubts, _exclusions, _studies
    return "\n".join(line for part in parts for line in part(folder))


def _identity(folder: SiteFolder) -> Iterator[str]:
    me = folder.member()
    yield f"Site: {me.name}, keys {me.fingerprint}"
    if not folder.federation_file.exists():
        yield "Coordinator: none has been joined"
        return
    federation = folder.federation()
    yield f"Coordinator: {federation.address}, fingerprint {federation.fingerprint}"
    yield f"Its certificate authority is valid until {authority_expiry(federation.ca):%Y-%m-%d}"
    if me not in federation.sites:
        yield f"The keys are new. Have {folder.request_file} enrolled, and join with the new federation.json."


def _node(folder: SiteFolder) -> Iterator[str]:
    report = Report([], [])
    if is_locked(folder.service_lock) and folder.endpoints.exists():
        endpoints, report = Endpoints.read(folder.endpoints), report_of(folder.endpoints)
        state = "but NOT able to answer" if report.problems else "and connected"
        yield f"Node: running {state}. Metrics at {endpoints.metrics}, health at {endpoints.health}"
    else:
        yield "Node: not running"
        if folder.federation_file.exists():
            with closing(Store(folder.database)) as store:
                report.warnings.extend(notices(folder.federation(), unfinished(store.approvals(), store.runs())))
    yield from report.lines()


def _audit(folder: SiteFolder) -> Iterator[str]:
    audit = folder.audit.verify()
    # A log that was deleted with its anchor begins anew, without the line that every member's log has.
    is_anew = folder.federation_file.exists() and all(e["event"] != "joined" for e in entries_in(folder.audit.path))
    chain = f"BROKEN at line {audit.broken_at or 1}" if audit.broken_at or is_anew else "intact"
    if audit.torn:
        chain += f", unfinished lines: {audit.torn}"
    yield f"Audit log: {folder.audit.path}, {audit.entries} entries, hash chain {chain}, latest hash {audit.head[:16]}"
    yield backup_in_words(folder.state)


def _budget(folder: SiteFolder) -> Iterator[str]:
    policy = folder.settings().policy
    with closing(Ledger(folder.ledger)) as ledger:
        epsilon, delta = ledger.left(policy)
        yield (
            f"Privacy budget left: ε = {epsilon:g} of {policy.max_epsilon:g}, δ = {delta:g} of {policy.max_delta:g}, "
            "for adding or removing one patient"
        )
        for charge in ledger.charges():
            # A charge that is known only from the audit log has no plan.
            answers = f", and has had {charge.answered} of {charge.planned} answers" if charge.planned else ""
            yield (
                f"  {charge.name!r} ({charge.study[:12]}) was charged ε = {charge.epsilon:g}, δ = {charge.delta:g} on "
                f"{charge.began}{answers}"
            )
            if charge.colluding_sites is not None:
                counted = policy.counted(charge.epsilon, charge.colluding_sites, charge.worst_epsilon)
                yield (
                    f"    Its noise is shared, with colluding_sites = {charge.colluding_sites}. In the worst case, "
                    f"where all other sites collude, ε = {charge.worst_epsilon:g}. "
                    f"Of the two, {counted:g} counts against max_epsilon."
                )


def _exclusions(folder: SiteFolder) -> Iterator[str]:
    try:
        require_intact(folder)
    except UserError as error:
        yield f"WARNING: {error}"
    else:
        yield from Exclusions.at(folder.exclusions).in_words()
    if unfinished_mark(folder).exists():
        yield "WARNING: `site exclude` was interrupted. Run it again."


def _studies(folder: SiteFolder) -> Iterator[str]:
    with closing(Store(folder.database)) as store:
        approvals, runs = store.approvals(), store.runs()
        if not approvals:
            yield "No study is approved."
        for approval in approvals:
            yield f"\nStudy {approval.settings['name']!r}, hash {approval.study[:12]}, data set {approval.data_set!r}"
            yield f"  {approval.term_in_words}"
            yield f"  Sites: {', '.join(approval.sites)}"
            for run in (run for run in runs if run.study == approval.study):
                results = folder.result_folder(run.study, run.run)
                state = f"results in {results}" if results.exists() else "closed" if run.closed else "open"
                yield f"  Run {run.run[:12]}, begun {run.began}: {run.answered} answers, {state}"
            yield from (f"  WARNING: {warning}" for warning in store.warnings(approval.study))
    yield from (f"\nOffered, and not approved: {offer}" for offer in open_offers(folder.path))
