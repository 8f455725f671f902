"""`site status`: what the operator needs to see at a glance."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from surlon.core.files import is_locked
from surlon.service.monitoring import Endpoints, is_healthy
from surlon_client.folder import SiteFolder
from surlon_client.ledger import Ledger
from surlon_client.store import Store


def site_status(path: Path | str) -> str:
    """The state of a site's node, its privacy budget and its studies.

    Args:
        path: The site's folder.

    Returns:
        The text that `surlon site status` prints.

    Example:
        >>> from pathlib import Path
        >>> from surlon_client import init_site
        >>> Path("visits.csv").touch()
        >>> site = init_site("site", "St Mary", "visits.csv")
        >>> print(site_status("site"))  # doctest: +ELLIPSIS
        Site: St Mary, keys ...
        No study is approved.
    """
    folder = SiteFolder.existing(path)
    return "\n".join([*_node(folder), *_budget(folder), *_studies(folder)])


def _node(folder: SiteFolder) -> Iterator[str]:
    me = folder.member()
    yield f"Site: {me.name}, keys {me.fingerprint}"
    if folder.federation_file.exists():
        federation = folder.federation()
        yield f"Coordinator: {federation.address}, fingerprint {federation.fingerprint}"
    else:
        yield "Coordinator: none has been joined"
    if is_locked(folder.service_lock) and folder.endpoints.exists():
        link = "connected" if is_healthy(folder.endpoints) else "NOT connected; `surlon site test` says why"
        endpoints = Endpoints.read(folder.endpoints)
        yield f"Node: running and {link}. Metrics at {endpoints.metrics}, health at {endpoints.health}"
    else:
        yield "Node: not running"
    audit = folder.audit.verify()
    chain = "intact" if audit.broken_at is None else f"BROKEN at line {audit.broken_at}"
    if audit.torn:
        chain += f", unfinished lines: {audit.torn}"
    yield f"Audit log: {folder.audit.path}, {audit.entries} entries, chain {chain}, head {audit.head[:16]}"


def _budget(folder: SiteFolder) -> Iterator[str]:
    policy = folder.settings().policy
    with closing(Ledger(folder.ledger)) as ledger:
        epsilon, delta = ledger.left(policy)
        yield (
            f"Privacy budget left: ε = {epsilon:g} of {policy.max_epsilon:g}, δ = {delta:g} of {policy.max_delta:g}, "
            "for adding or removing one patient"
        )
        for charge in ledger.charges():
            yield (
                f"  {charge.name!r} ({charge.study[:12]}) was charged ε = {charge.epsilon:g}, δ = {charge.delta:g} on "
                f"{charge.began}, and has had {charge.answered} of {charge.planned} answers"
            )
            if charge.colluding_sites is not None:
                counted = policy.counted(charge.epsilon, charge.colluding_sites, charge.worst_epsilon)
                yield (
                    f"    Its noise is shared, with colluding_sites = {charge.colluding_sites}. In the worst case, "
                    f"where all other sites collude, ε = {charge.worst_epsilon:g}. "
                    f"Of the two, {counted:g} counts against max_epsilon."
                )


def _studies(folder: SiteFolder) -> Iterator[str]:
    with closing(Store(folder.database)) as store:
        approvals, runs = store.approvals(), store.runs()
        if not approvals:
            yield "No study is approved."
        for approval in approvals:
            yield f"\nStudy {approval.settings['name']!r}, hash {approval.study[:12]}, data set {approval.data_set!r}"
            yield f"  Sites: {', '.join(approval.sites)}"
            for run in (run for run in runs if run.study == approval.study):
                results = folder.result_folder(run.study, run.run)
                state = f"results in {results}" if results.exists() else "closed" if run.closed else "open"
                yield f"  Run {run.run[:12]}, begun {run.began}: {run.answered} answers, {state}"
            yield from (f"  WARNING: {warning}" for warning in store.warnings(approval.study))
