"""What a withdrawal of consent means for a site's studies and finished models, in words for its operator."""

from collections.abc import Iterator

from surlon.protocol.codes import Refusal
from surlon_client.data import ApprovedData, patients_in_study
from surlon_client.erasure import objection_to
from surlon_client.exclusions import Exclusion
from surlon_client.folder import SiteFolder
from surlon_client.store import Approval, SiteRun, Store


def what_it_means(
    folder: SiteFolder,
    store: Store,
    approvals: list[Approval],
    runs: list[SiteRun],
    entry: Exclusion | None,
    data_set: str | None,
) -> Iterator[str]:
    """`approvals` and `runs` are those from before. There is no `entry` if the patients were excluded already."""
    yield (
        f"Excluded from {'every data set' if data_set is None else f'the data set {data_set!r}'}. No study reads them "
        "again, even from a later export. Their records stay in your own export and scan files until you remove them."
    )
    if entry and entry.cover:
        yield (
            "So that no difference between two runs reveals them, studies without epsilon also set aside "
            f"{len(entry.cover)} other patients, chosen in secret"
            + (f", and take back {len(entry.returned)} who hid an earlier withdrawal." if entry.returned else ".")
        )
    if entry and not entry.covered:
        yield (
            "WARNING: this site has too few patients like them to hide the change. The coordinator will refuse runs "
            "without epsilon on these sites until min_cell patients have changed. Private studies are not affected."
        )
    now = {approval.study: approval for approval in store.approvals()}
    closed = {run.run for run in store.runs() if run.closed}
    for approval in approvals:
        if data_set in (None, approval.data_set):
            lost = [
                run.run[:12] for run in runs if run.study == approval.study and not run.closed and run.run in closed
            ]
            effect = _effect(folder, approval, now.get(approval.study), lost, entry)
            yield f"\nStudy {approval.settings['name']!r} ({approval.study[:12]}) {effect}"
    studies = {each.study[:12] for each in store.approvals(ended_too=True) if data_set in (None, each.data_set)}
    if results := [path for path in sorted(folder.results.glob("*-*")) if path.name[:12] in studies]:
        yield (
            "\nFinished models stay as they are, here and wherever they were sent. One that was trained on these "
            "patients is still influenced by them, within the limit of epsilon if it is private, and only a new study "
            "replaces it. The report beside each names nobody, but its curves and small groups count them: delete it "
            "if that is not wanted."
        )
        yield from (f"  {path}" for path in results)


def _effect(
    folder: SiteFolder, before: Approval, now: Approval | None, lost_runs: list[str], entry: Exclusion | None
) -> str:
    if now is None:
        return f"is withdrawn, because it {objection_to(folder, before)}"
    if now.is_private and entry and all(copy.study != now.study for copy in entry.copies):
        return "is private, and its copy of the records had no patient with these ids."
    if now.is_private:
        return (
            "is private, and goes on without them at no new charge. The coordinator is told nothing. Noisy answers "
            "that the site has already sent remain as they are, and a repeated run gets the same ones."
        )
    settings = folder.settings()
    try:
        study = now.as_it_was_read(now.approved_study())
        patients = patients_in_study(study, ApprovedData(study, settings.data[now.data_set], now.data).records)
    except (Refusal, KeyError):
        return "answers nothing, because its data are not the approved ones. Approve it again for a new run."
    if patients < settings.policy.min_patients:
        return f"answers nothing, because its {patients} remaining patients are fewer than the policy's min_patients."
    if now.data == before.data:
        return "is unchanged, and does not use them."
    lost = (
        f" Its open runs cannot go on: {', '.join(lost_runs)}. The coordinator must start a new run, without "
        "--start-from."
    )
    return f"stays approved, now with {patients} patients.{lost if lost_runs else ''}"
