"""What a site warns of before a study meets it: an expiry, or a site that has gone."""

from collections.abc import Iterator, Sequence
from datetime import timedelta

from surlon.protocol.roster import FederationFile
from surlon.service.tls import AUTHORITY_NOTICE, authority_expiry, expiry_warning
from surlon_client.store import Approval, SiteRun

_APPROVAL_NOTICE = timedelta(days=14)


def unfinished(approvals: Sequence[Approval], runs: Sequence[SiteRun]) -> list[Approval]:
    """Those with an open run, and those that still await their first. To the others, expiry does no harm."""
    begun, running = {run.study for run in runs}, {run.study for run in runs if not run.closed}
    return [each for each in approvals if each.study in running or not (each.study in begun or each.has_expired)]


def notices(federation: FederationFile, approvals: Sequence[Approval]) -> Iterator[str]:
    remedy = "Ask the coordinator for a new federation.json, and join with it."
    yield from expiry_warning(
        "The coordinator's certificate authority", authority_expiry(federation.ca), AUTHORITY_NOTICE, remedy
    )
    for approval in approvals:
        what = f"The approval of {approval.settings['name']!r} ({approval.study[:12]})"
        if approval.expires:
            yield from expiry_warning(what, approval.expires, _APPROVAL_NOTICE, "Approve it again, or withdraw it.")
        if gone := [member.name for member in approval.roster if not federation.vouches_for(member)]:
            yield f"{what} names revoked keys of {', '.join(gone)}. Approve it again, or withdraw it."
