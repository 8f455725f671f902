"""What lies behind a real site's gate: its approvals, its policy, its data, its stored answers and its audit log."""

import gc
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from surlon.core.devices import resolve_device
from surlon.core.files import drafting, stamp
from surlon.data.cohort.roles import at_a_site
from surlon.features.moments import InputSums
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.models.files import write_model
from surlon.models.fitted import FittedModel
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.masks import Masks
from surlon.protocol.messages import Greeting, Header, Reply, Request
from surlon.protocol.roster import roster_hash
from surlon.questions.bounded import BoundedQuestion
from surlon.questions.characteristics import CharacteristicOverlaps
from surlon.questions.differences import ChangedPatients, fingerprint_of
from surlon.questions.evaluation import ScoreCounts
from surlon.service.logs import log
from surlon.study.hashing import settings_digest
from surlon.study.schema import Study
from surlon_client.data import ApprovedData, patients_in_study
from surlon_client.epoch import epoch_of
from surlon_client.erasure import finish_exclusions
from surlon_client.folder import SiteFolder
from surlon_client.gate import Admission
from surlon_client.integrity import require_intact
from surlon_client.ledger import Ledger
from surlon_client.metrics import SiteMetrics
from surlon_client.offers import keep_offer
from surlon_client.settings import Policy
from surlon_client.snapshot import read_snapshot
from surlon_client.store import Approval, Store
from surlon_client.units import UnitCheck

_STUDIES_KEPT_WARM = 2


@dataclass
class _LoadedStudy:
    source: tuple[object, ...]
    """The approval and the files from which this was made."""
    approval: Approval
    roster: str
    data: ApprovedData | None
    """None for a private study, which never looks at the site's files again."""
    admission: Admission
    policy: Policy
    units: UnitCheck


class Hospital:
    """Approvals, site.toml and federation.json are consulted for every request, so a change needs no restart."""

    def __init__(self, folder: SiteFolder, metrics: SiteMetrics) -> None:
        self._folder, self._metrics = folder, metrics
        require_intact(folder)
        finish_exclusions(folder)
        settings = folder.settings()
        self._name, self._epoch = settings.name, epoch_of(folder)
        self._ledger, self._store = Ledger(folder.ledger), Store(folder.database)
        self._warm: dict[str, _LoadedStudy] = {}
        self._show_budget(settings.policy)

    def shut_down(self) -> None:
        self._store.close()
        self._ledger.close()

    def drop_stale(self) -> None:
        """An idle node must not keep in memory a study that has ended, or a patient who has withdrawn."""
        for study in [study for study, warm in self._warm.items() if self._store.approval(study) != warm.source[0]]:
            del self._warm[study]
            gc.collect()

    def offered(self, request: Request) -> None:
        keep_offer(self._folder, request)

    def greet(self, request: Request) -> Greeting:
        approval, left = Approval.model_validate_json(self._approval(request.header.terms.study)), None
        study = approval.approved_study()
        if request.description != settings_digest(study):
            raise Refusal(Code.VERSION, "the coordinator's release gives the study other keys or other defaults")
        if study.is_private:
            # Whatever this site would refuse, it refuses now, before the others are charged.
            policy = self._warmed(approval.study).policy
            if objection := self._ledger.objection(study, approval.data, policy, approval.roster):
                raise Refusal(Code.BUDGET, objection)
            left = self._show_budget(policy)
        first_method = self._ledger.has_first_method(approval.study)
        return Greeting(
            site=self._name,
            sites=approval.sites,
            roster=roster_hash(approval.roster),
            epsilon_left=left,
            first_method=first_method,
            scan_method=approval.scan_method,
            epoch=self._epoch,
            unused=self._store.unused_number(request.header.terms.run),
        )

    def admit(self, header: Header) -> Admission:
        terms = header.terms
        if header.kind == "question" and self._epoch not in (None, *header.epochs):
            raise Refusal(
                Code.RESTORED,
                "the secure-aggregation masks are those from before the restore. The run goes on with new ones.",
            )
        warm = self._warmed(terms.study)
        if terms.roster != warm.roster:
            raise Refusal(Code.ROSTER_CHANGED, f"the study was approved with {', '.join(warm.approval.sites)}")
        if warm.data:
            warm.data.require_unchanged(terms.run)
        self._store.enter_run(terms, warm.approval.data, any_roster=warm.approval.is_private)
        return warm.admission

    def notice(self, request: Request, question: Question) -> None:
        header = request.header
        warm = self._warm[header.terms.study]
        # Before the fingerprint, which would keep a run on mended data from following a refused one.
        warm.units.inspect(request, question)
        site = warm.admission.workspace
        compares = isinstance(question, ChangedPatients | CharacteristicOverlaps)
        site.earlier = self._store.fingerprints(warm.approval.sites) if compares else {}
        if isinstance(question, InputSums | ScoreCounts) and not self._store.has_fingerprint(header.terms.run):
            # The first one noted stands, and a run that trains sums its inputs before it counts any score.
            own = fingerprint_of(site) if isinstance(question, InputSums) else fingerprint_of(site).without_tests()
            self._store.note_fingerprint(header.terms.run, warm.approval.sites, own)

    def once(self, request: Request, answer: Callable[[], Reply]) -> Reply:
        with self._metrics.answer_seconds.time():
            return self._store.once(request, answer)

    def count(self, request: Request, quota: int) -> None:
        self._store.count(request, quota)

    def spend(
        self, header: Header, question: BoundedQuestion, draw: Callable[[], NDArray[np.float64]]
    ) -> NDArray[np.float64]:
        warm = self._warm[header.terms.study]
        study, approval = warm.admission.workspace.study, warm.approval
        values = self._ledger.once(study, approval.data, warm.policy, question, draw, approval.roster)
        self._show_budget(warm.policy)
        return values

    def keep(self, header: Header, admission: Admission, model: Callable[[], FittedModel]) -> None:
        from surlon.reports.site import write_site_report

        study = header.terms.study
        folder = self._folder.result_folder(study, header.terms.run)
        # Every run of a private study ends in the same model, and each report is a pass over exact data to be timed.
        alike = [run.run for run in self._store.runs() if run.study == study and admission.workspace.study.is_private]
        if folder.exists() or any(self._folder.result_folder(study, run).exists() for run in alike):
            return
        delivered = model().at_sites([admission.workspace])
        with drafting(folder) as draft:
            write_model(draft / "model", _with_own_encoder(delivered, admission.workspace.study))
            try:
                write_site_report(admission.workspace, delivered, draft)
            except Exception:
                # The report depends on the data, so not even its failure may show outside.
                log.exception("The site's report failed.")
                self._warn(header, "report", [f"{folder} has no report. {self._folder.log_file} says why."])
        log.info("The final model and this site's report are in %s.", folder)

    def close(self, header: Header) -> None:
        self._store.close_run(header.terms.run)

    def failed(self, error: Exception) -> None:
        if isinstance(error, Refusal):
            log.warning("Refused (%s): %s", error.code, error)
        else:
            log.error("Failed to answer. The coordinator gets only the code '%s'.", Code.SITE_ERROR, exc_info=error)

    def record(self, request: Request | None, reply: Reply) -> None:
        asked: dict[str, object] = {}
        if request:
            header = request.header
            asked = {"kind": header.kind, "study": header.terms.study, "run": header.terms.run}
            if header.kind == "question":
                asked |= {"question": header.question, "number": header.number}
                asked |= {"epochs": header.epochs} if header.epochs else {}
            asked["request_sha256"] = request.digest
        sent = hashlib.sha256(reply.description.encode() + reply.blob).hexdigest()
        self._folder.audit.append("reply", **asked, code=reply.code.value, bytes=reply.size, reply_sha256=sent)
        self._metrics.note(request, reply)

    def _show_budget(self, policy: Policy) -> float:
        self._metrics.epsilon_spent.set(self._ledger.spent(policy)[0])
        self._metrics.epsilon_left.set(left := self._ledger.left(policy)[0])
        return left

    def _approval(self, study: str) -> str:
        if (approval := self._store.approval(study)) is None:
            self._warm.pop(study, None)
            raise Refusal(Code.NOT_APPROVED, f"the study {study[:12]} is not approved, or its approval has expired")
        return approval

    def _warmed(self, study: str) -> _LoadedStudy:
        approval = self._approval(study)
        source = approval, stamp(self._folder.settings_file), stamp(self._folder.federation_file)
        warm = self._warm.pop(study, None)
        if warm is None or warm.source != source:
            warm = None
            while len(self._warm) >= _STUDIES_KEPT_WARM:
                del self._warm[next(iter(self._warm))]
            warm = self._load(Approval.model_validate_json(approval), source)
        self._warm[study] = warm
        return warm

    def _load(self, approval: Approval, source: tuple[object, ...]) -> _LoadedStudy:
        settings, study = self._folder.settings(), approval.approved_study()
        federation = self._folder.federation()
        if gone := [member for member in approval.roster if not federation.vouches_for(member)]:
            names = ", ".join(sorted(member.name for member in gone))
            raise Refusal(Code.ROSTER_CHANGED, f"federation.json no longer lists the approved keys of {names}")
        if approval.data_set not in settings.data:
            raise Refusal(Code.DATA_CHANGED, f"site.toml no longer has the data set '{approval.data_set}'")
        if study.is_private:
            # The patients were counted at approval. A refusal now would give away a count without noise.
            data, records = None, read_snapshot(self._folder.snapshot(approval.study), approval.data)
            patients = settings.policy.min_patients
        else:
            data = ApprovedData(approval.as_it_was_read(study), settings.data[approval.data_set], approval.data)
            records, patients = data.records, patients_in_study(study, data.records)
        if objections := settings.policy.objections(study, len(approval.roster), patients):
            raise Refusal(Code.POLICY, " ".join(objections))
        honest_sites = study.privacy.honest_sites(len(approval.roster))
        workspace = Workspace(
            *at_a_site(study, records, self._name, approval.sites), resolve_device(settings.device), honest_sites
        )
        masks = None
        if study.federation.secure_aggregation:
            key = self._folder.keys().mask_for(approval.roster)
            masks = Masks(self._name, key, {m.name: m.mask_public for m in approval.roster})
        log.info("Study %r (%s) is loaded on %s.", study.name, approval.study[:12], workspace.device)
        admission = Admission(workspace, approval.sites, masks, settings.policy.share_metrics)
        units = UnitCheck(workspace, settings.data[approval.data_set], self, partial(self._store.warn, approval.study))
        return _LoadedStudy(source, approval, roster_hash(approval.roster), data, admission, settings.policy, units)

    def _warn(self, header: Header, topic: str, warnings: list[str]) -> None:
        for warning in warnings:
            log.warning("%s", warning)
        self._store.warn(header.terms.study, topic, warnings)


def _with_own_encoder(model: FittedModel, approved: Study) -> FittedModel:
    """Where the coordinator keeps the encoder means nothing here."""
    scans = model.study.scans.model_copy(update={"encoder": approved.scans.encoder})
    return model.replace(study=model.study.model_copy(update={"scans": scans}))
