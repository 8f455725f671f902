"""A federation inside one process, on the same ServerApp, ClientApp and gate as a real one."""

import hashlib
import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar, cast
from weakref import WeakKeyDictionary

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import Context
from flwr.serverapp import Grid

from surlon.data.cohort.records import Records
from surlon.data.cohort.roles import at_a_site
from surlon.estimation.checkpoint import Checkpoint
from surlon.estimation.site_figures import FiguresRequest
from surlon.features.question import Question
from surlon.features.workspace import Workspace
from surlon.protocol.codes import require_within_quota
from surlon.protocol.masks import Masks
from surlon.protocol.messages import Greeting, Header, Reply, Request, Terms
from surlon.study.hashing import study_hash
from surlon.study.schema import Study
from surlon_client.app import client_app
from surlon_client.gate import Admission, Gate
from surlon_client.request_validator import Permitted, RequestValidator
from surlon_server.app import gather, server_app
from surlon_server.federation import Federation
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.site_threads import site_threads

T = TypeVar("T")

_REQUESTS_REMEMBERED = 8


class _SharedValidator(RequestValidator):
    """For sites with the very same study. It reads and checks each request once, and holds nothing of any site's."""

    def __init__(self) -> None:
        super().__init__()
        self._requests = lru_cache(_REQUESTS_REMEMBERED)(lambda fields: Request.parse(dict(fields)))
        self._bodies = WeakKeyDictionary[Request, object]()

    def read(self, fields: Mapping[str, object]) -> Request:
        return self._requests(tuple(fields.items()))

    def question(self, request: Request, study: Study) -> Permitted:
        return self._once(super().question, request, study)

    def figures(self, request: Request, study: Study) -> FiguresRequest:
        return self._once(super().figures, request, study)

    def _once(self, validate: Callable[[Request, Study], T], request: Request, study: Study) -> T:
        if (body := self._bodies.get(request)) is None:
            body = self._bodies[request] = validate(request, study)
        return cast(T, body)


@dataclass(frozen=True)
class SimulatedSite:
    """A site that has approved the study, writes nothing, and lets its errors through as they are."""

    name: str
    admission: Admission
    asked: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))

    def offered(self, request: Request) -> None:
        pass

    def greet(self, request: Request) -> Greeting:
        method = self.admission.workspace.study.scans.prepared_as
        return Greeting(site=self.name, sites=self.admission.sites, scan_method=method)

    def admit(self, header: Header) -> Admission:
        return self.admission

    def notice(self, request: Request, question: Question) -> None:
        pass

    def once(self, request: Request, answer: Callable[[], Reply]) -> Reply:
        return answer()

    def count(self, request: Request, quota: int) -> None:
        kind = request.header.question or request.header.kind
        self.asked[kind].add(hash((request.description, request.blob)))
        require_within_quota(kind, len(self.asked[kind]), quota)

    def spend(self, header: Header, question: Question, draw: Callable[[], T]) -> T:
        return draw()

    def keep(self, header: Header, admission: Admission, model: object) -> None:
        pass

    def close(self, header: Header) -> None:
        pass

    def failed(self, error: Exception) -> None:
        raise error

    def record(self, request: Request | None, reply: Reply) -> None:
        pass


def simulated_gates(
    study: Study, roster: Sequence[str], sites: Mapping[str, Records], run: str, device: str = "cpu"
) -> dict[int, Gate]:
    """The gates of `sites`, by their place in `roster`.

    Keys are derived from `run`, so that every process of a simulation finds the same. They keep nothing secret.
    """
    names, honest = tuple(roster), study.privacy.honest_sites(len(roster))
    masked = study.simulation.masks or honest > 1
    seeds = {name: hashlib.sha256(f"{run} {name}".encode()).digest() for name in names if masked}
    keys = {name: X25519PrivateKey.from_private_bytes(seed) for name, seed in seeds.items()}
    public = {name: key.public_key() for name, key in keys.items()}
    gates, validators = {}, defaultdict[str, RequestValidator](_SharedValidator)
    for name, records in sites.items():
        workspace = Workspace(*at_a_site(study, records, name, names), device, honest)
        admission = Admission(workspace, names, Masks(name, keys[name], public) if keys else None)
        gates[names.index(name)] = Gate(SimulatedSite(name, admission), validators[workspace.study.scans.prepared_as])
    return gates


def simulated_terms(study: Study, sites: Iterable[str]) -> Terms:
    names = list(sites)
    study.at_sites(names).privacy.honest_sites(len(names))  # Refused here, and not inside a worker.
    roster = hashlib.sha256(json.dumps(names).encode()).hexdigest()
    return Terms(study=study_hash(study), roster=roster, run=secrets.token_hex(16))


def coordinate(
    study: Study, terms: Terms, grid: Grid, context: Context, job: Callable[[Federation, Checkpoint], T]
) -> T:
    """The result of `job`, done inside the ServerApp with the simulated sites behind `grid`."""
    results: list[T] = []
    app = server_app(
        lambda grid, _: (gather(grid, study, terms), Checkpoint()),
        lambda federation, checkpoint: results.append(job(federation, checkpoint)),
    )
    app(grid, context)
    return results[0]


def federate(
    study: Study, sites: Mapping[str, Records], job: Callable[[Federation, Checkpoint], T], *, device: str = "cpu"
) -> T:
    """The result of `job`, with one node in this process for each of `sites`."""
    terms = simulated_terms(study, sites)
    with site_threads(study, sites, device) as pool:
        # Sites that take turns can share the reading of each question.
        groups = [{name: records} for name, records in sites.items()] if pool else [sites]
        gates: dict[int, Gate] = {}
        for group in groups:
            gates |= simulated_gates(study, list(sites), group, terms.run, device)
        grid = InProcessGrid(client_app(lambda context: gates[partition_of(context)]), len(gates), pool)
        return coordinate(study, terms, grid, grid.server_context(), job)
