"""The operator's consent to a study, and its withdrawal."""

import re
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from surlon.core.errors import UserError
from surlon.core.terminal import Watcher, unwatched
from surlon.data.study_file import StudySource, load_study
from surlon.protocol.roster import roster_hash
from surlon.service.database import databases_in
from surlon.study.hashing import shared_settings, study_hash
from surlon.study.schema import Study
from surlon_client import term
from surlon_client.audit import entries_in
from surlon_client.cover import Grouping
from surlon_client.folder import Confirm, SiteFolder
from surlon_client.integrity import require_intact
from surlon_client.journal import update_journal
from surlon_client.ledger import Ledger
from surlon_client.settings import Policy, SiteSettings, is_masked
from surlon_client.store import Approval, Store
from surlon_client.study_roster import roster_for
from surlon_client.trust import require_trust, require_uncharged, what_trust_means

if TYPE_CHECKING:
    from surlon_client.proposal import Proposal

_TERMS = (
    "\nBelow, the inputs are the data that the model predicts from. A landmark is a time at which the study makes "
    "predictions, and a horizon is how far ahead they look. The risk score is what the model makes of a patient's "
    "inputs, and the linear score is its Cox part. The loss measures the model's error, and its gradient says how to "
    "improve the model."
)


def approve(
    path: Path | str,
    study: StudySource,
    confirm: Confirm,
    *,
    trust_coordinator: bool = False,
    data_set: str | None = None,
    approver: str | None = None,
    expires: term.Expiry | None = None,
    watch: Watcher = unwatched,
) -> str | None:
    """Check the site's data and policy against a study, and approve it if `confirm` agrees.

    Args:
        path: The site's folder.
        study: A study, its file, or a mapping of the same shape.
        confirm: Gets what the study would ask of this site, in plain words, and says whether to approve.
        trust_coordinator: Accept a study without `[privacy] epsilon`. Its sums carry no noise, so a coordinator that
            alters its software can work out single patients' records.
        data_set: Which of the site's data sets to use, if it has several.
        approver: Who approves, for the audit log. By default, the name of the account.
        expires: When the site stops answering: a date, a time or a duration, also as text such as "2030-12-31" or
            "90d". By default after the policy's `max_approval_days`, or else never.
        watch: Told how far the reading has come.

    Returns:
        The study's hash, or None if `confirm` declined.

    Examples:
        >>> approve("site", "study.toml", lambda text: input(text + "\\nApprove? ") == "yes")  # doctest: +SKIP
    """
    from surlon.models.conformance import check_plugin
    from surlon_client.data import outside_bounds, patients_in_study
    from surlon_client.erasure import erase, exclusively, finish_exclusions
    from surlon_client.proposal import propose
    from surlon_client.units import require_plausible

    folder, study = SiteFolder.existing(path), load_study(study)
    require_intact(folder)
    settings, roster = folder.settings(), roster_for(folder, study)
    if settings.name not in (member.name for member in roster):
        raise UserError(f"The study's [federation] sites leave out {settings.name}, so there is nothing to approve.")
    study.privacy.honest_sites(len(roster))
    data_set = _chosen_data_set(folder, settings, data_set)
    approver, ends = term.approver_named(approver), term.end_of_term(expires, settings.policy.max_approval_days)
    if not study.is_private:
        require_trust(folder, settings, study, data_set, given=trust_coordinator)
    finish_exclusions(folder)
    export, exclusions = settings.data[data_set], settings.data[data_set].exclusions()
    proposal = propose(folder, study, data_set, export.heeding(exclusions.ids), watch)
    records, reading = proposal.records, proposal.reading
    study, patients = study.with_scans_found(records.scan_method), patients_in_study(study, proposal.taking_part)
    check_plugin(study)
    if objections := settings.policy.objections(study, len(roster), patients):
        lines = [f"{folder.settings_file}, policy: {objection}" for objection in objections]
        raise UserError("\n".join([*lines, "Have the coordinator change the study, or relax the policy."]))
    if reading:
        require_plausible(study, records, export, folder.settings_file)
    approval = Approval(
        study=study_hash(study),
        settings=shared_settings(study),
        roster=roster,
        data_set=data_set,
        data=proposal.pinned,
        path=str(export.path.resolve()),
        scan_method=records.scan_method,
        encoder=study.scans.encoder,
        approver=approver,
        given=term.now(),
        expires=ends,
        exclusions=exclusions.ids,
    )
    if not study.is_private:
        for data in (proposal.held, *(copy.approved for copy in exclusions.copies_holding(proposal.held))):
            require_uncharged(folder, settings, data_set, data)
    with databases_in(folder.state), closing(Store(folder.database)) as store:
        source = export.path if reading else "the copy on which the study has spent its budget"
        lines = [
            f"Study {study.name!r}, hash {approval.study[:12]}",
            f"Sites: {', '.join(approval.sites)}",
            f"Data: {source}, where {patients} of {len(records)} patients reach a landmark",
            *exclusions.in_words(),
            f"Approver: {approver}",
            f"Expires: {term.shown(ends) if ends else 'never'}",
            *(f"Note: {note}" for note in records.notes),
            *(f"Note: {note}" for note in (outside_bounds(study, records) if study.is_private else ())),
            *_in_plain_words(study, len(roster), settings.policy),
            *(_privacy_cost(folder, study, approval, settings.policy) if study.is_private else ()),
            *dict.fromkeys(_differences(approval, store.approvals(ended_too=True))),
        ]
        if not confirm("\n".join(lines)):
            return None
        with exclusively(folder):
            if export.exclusions() != exclusions:
                # The reading may have put the patient's scans back into the cache.
                if reading:
                    store.note_reading(data_set, reading, None)
                erase(folder, store, watch)
                raise UserError("A patient was excluded meanwhile, so nothing was approved. Run the command again.")
            _put_in_force(folder, store, study, approval, proposal)
    return approval.study


def _put_in_force(folder: SiteFolder, store: Store, study: Study, approval: Approval, proposal: "Proposal") -> None:
    from surlon.questions.allocation import worst_epsilon
    from surlon_client.erasure import drop_unused_copies
    from surlon_client.snapshot import write_snapshot

    records = proposal.records
    terms: dict[str, object] = {"trust_coordinator": True}
    if study.is_private:
        update_journal(folder)
        terms = {"epsilon": study.privacy.epsilon, "delta": study.privacy.delta}
        terms["colluding_sites"] = study.privacy.colluding_sites
        terms["worst_epsilon"] = worst_epsilon(study, len(approval.roster))
    if proposal.reading:
        drop_unused_copies(folder, store)
        if study.is_private:
            write_snapshot(records, folder.snapshot(approval.study), approval.data)
        grouping = None if study.is_private else Grouping.of(study.at_sites(approval.sites), records)
        # A restored site may have forgotten a run that summed these patients.
        summed = any(entry["event"] == "restored" for entry in entries_in(folder.audit.path))
        number = store.note_reading(approval.data_set, proposal.reading, grouping, summed=summed)
        approval = approval.model_copy(update={"grouping": number})
    if records.scan_failed is not None:
        terms["failed_scans"] = int(records.scan_failed.sum())
    expires = approval.expires and approval.expires.isoformat()
    terms |= {"approver": approval.approver, "account": term.account(), "expires": expires}
    roster = roster_hash(approval.roster)
    folder.audit.append("approved", study=approval.study, name=study.name, roster=roster, data=approval.data, **terms)
    if study.is_private:
        update_journal(folder)
    store.approve(approval)
    store.warn(approval.study, "failed scans", records.scan_failures)
    if not study.is_private:
        # It spends nothing, so it need not wait for the journal's disk.
        with suppress(UserError):
            update_journal(folder)


def withdraw(path: Path | str, study: StudySource) -> str:
    """End a study at this site, and close its runs for good.

    Args:
        path: The site's folder.
        study: The study, or the start of its hash.

    Returns:
        The study's hash.

    Examples:
        >>> withdraw("site", "study.toml")  # doctest: +SKIP
    """
    folder = SiteFolder.existing(path)
    is_hash = isinstance(study, str) and re.fullmatch("[0-9a-f]{8,64}", study) and not Path(study).exists()
    ended = end_study(folder, str(study) if is_hash else study_hash(load_study(study)))
    update_journal(folder, done=True)
    return ended


def end_study(folder: SiteFolder, start: str) -> str:
    """Withdraw the study whose hash starts like this. The caller updates the journal."""
    from surlon_client.erasure import exclusively

    with exclusively(folder), databases_in(folder.state), closing(Store(folder.database)) as store:
        matches = [approval.study for approval in store.approvals() if approval.study.startswith(start)]
        if len(matches) != 1:
            raise UserError(
                f"{len(matches)} approved studies have the hash {start[:12]}. "
                f"`surlon site status {folder.path}` lists them."
            )
        # The copy goes first: after a crash in between, the same command still finds the study.
        shutil.rmtree(folder.snapshot(matches[0]), ignore_errors=True)
        store.withdraw(matches[0])
    folder.audit.append("withdrawn", study=matches[0], account=term.account())
    return matches[0]


def _chosen_data_set(folder: SiteFolder, settings: SiteSettings, name: str | None) -> str:
    if name is None and len(settings.data) == 1:
        return next(iter(settings.data))
    if name is None or name not in settings.data:
        raise UserError(
            f"{folder.settings_file} has the data sets {', '.join(settings.data)}. Name one with --data-set."
        )
    return name


def _in_plain_words(study: Study, sites: int, policy: Policy) -> Iterator[str]:
    from surlon.questions.catalogue import questions_of

    inputs = [*study.data.inputs, *(["scans"] if study.data.images else [])]
    yield f"Data used: each patient's outcome, follow-up and visit times, and {', '.join(map(repr, inputs))}"
    how_often = "only as often as the privacy plan allows" if study.is_private else "a limited number of times"
    yield _TERMS
    yield f"\nThe coordinator may ask, {how_often}, for these sums over this site's patients:"
    for reveals in (question.reveals for question in questions_of(study).values()):
        yield f"  - {reveals[0].upper()}{reveals[1:].rstrip('.')}."
    if is_masked(study, sites):
        yield f"\nSecure aggregation masks every sum: the coordinator can read only the total over all {sites} sites."
    else:
        yield "\nWITHOUT secure aggregation: the coordinator or the other site can work out this site's own sums."
    if study.is_private:
        yield (
            "The study is differentially private: this site adds noise to everything that it sends. The budget ε "
            "limits how much any one patient can affect that."
        )
    else:
        yield (
            f"Risk scores are summed over groups of at least {study.privacy.min_cell} patients, of whom only one or "
            "two may have had the event. The coordinator forms the groups over all sites together, so this site's "
            "share of one may be a single patient."
        )
        yield f"{what_trust_means(study)} Approve only if you trust it to run surlon unchanged."
    if policy.share_metrics and not study.is_private:
        yield "This site's own accuracy and baseline hazard are also sent, unmasked, as its policy allows."
    else:
        yield "This site's own accuracy and baseline hazard stay here."


def _privacy_cost(folder: SiteFolder, study: Study, approval: Approval, policy: Policy) -> Iterator[str]:
    """Raises `UserError` if the site cannot pay it."""
    from surlon.questions.allocation import budget_of, worst_epsilon
    from surlon.reports.privacy import in_plain_words

    yield from in_plain_words(study, len(approval.roster))
    with closing(Ledger(folder.ledger)) as ledger:
        if objection := ledger.objection(study, approval.data, policy, approval.roster):
            raise UserError(f"{folder.settings_file}, policy: {objection} `surlon site status` lists the charges.")
        yield f"This site has ε = {ledger.left(policy)[0]:g} left. " + (
            "The study has been charged already, and costs nothing more. A step that it repeats gets the stored "
            "answer, or none."
            if any(charge.study == approval.study for charge in ledger.charges())
            else "The study's whole ε is charged when the coordinator first asks for a sum."
        )
    epsilon = budget_of(study).epsilon
    if (worst := worst_epsilon(study, len(approval.roster))) > epsilon:
        counted = policy.counted(epsilon, study.privacy.colluding_sites, worst)
        yield (
            f"By this site's policy, ε = {counted:g} counts against max_epsilon. Once it has been charged, the study's "
            "sites cannot change."
        )
    yield f"The study uses a copy of the records, kept in {folder.snapshot(approval.study)} until it is withdrawn."


def _differences(approval: Approval, earlier: list[Approval]) -> Iterator[str]:
    """Two totals that differ by one site, or by a few patients, give away that difference."""
    for other in earlier:
        if other.data_set != approval.data_set:
            continue
        if changed := sorted(set(other.sites) ^ set(approval.sites)):
            yield (
                f"\nWARNING: study {other.study[:12]} was approved with other sites. Comparing the two can show the "
                f"coordinator the totals of {', '.join(changed)}."
            )
        if other.is_private != approval.is_private:
            yield (
                f"\nWARNING: of this study and {other.study[:12]}, which uses the same data, only one is private. "
                "Its guarantee does not cover what the other gives away."
            )
        if other.study == approval.study and other.data != approval.data:
            yield (
                "\nWARNING: the data have changed since this study was approved. Its unfinished runs cannot go on, "
                "and comparing an old run with a new one can show the coordinator what changed."
            )
