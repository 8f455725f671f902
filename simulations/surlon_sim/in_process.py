"""A federation inside one process, on the same ServerApp, ClientApp and gate as a real one."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from surlon.cohort.records import Records
from surlon.protocol.masks import Masks
from surlon.protocol.messages import Header, Reply, Request, Terms
from surlon.protocol.study_hash import study_hash
from surlon.questions.base import Question
from surlon.questions.workspace import Workspace
from surlon.study.schema import Study
from surlon_client.app import client_app
from surlon_client.gate import Admission, Gate
from surlon_server.app import name_nodes, server_app
from surlon_server.checkpoint import Checkpoint
from surlon_server.courier import Courier
from surlon_server.federation import Federation
from surlon_sim.grid import InProcessGrid

T = TypeVar("T")


@dataclass(frozen=True)
class SimulatedSite:
    """A site that has approved the study, writes nothing, and lets its errors through as they are."""

    name: str
    admission: Admission

    def roster(self, study: str) -> tuple[str, ...]:
        return self.admission.sites

    def admit(self, header: Header) -> Admission:
        return self.admission

    def notice(self, header: Header, question: Question) -> None:
        pass

    def once(self, request: Request, answer: Callable[[], Reply]) -> Reply:
        return answer()

    def keep(self, header: Header, admission: Admission, model: object) -> None:
        pass

    def close(self, header: Header) -> None:
        pass

    def failed(self, error: Exception) -> None:
        raise error

    def record(self, request: Request | None, reply: Reply) -> None:
        pass


def simulated_gates(study: Study, sites: Mapping[str, Records], device: str = "cpu") -> list[Gate]:
    names = tuple(sites)
    keys = {name: X25519PrivateKey.generate() for name in names if study.simulation.masks}
    public = {name: key.public_key() for name, key in keys.items()}
    gates = []
    for name, records in sites.items():
        masks = Masks(name, keys[name], public) if keys else None
        gates.append(Gate(SimulatedSite(name, Admission(Workspace(study, records, device), names, masks))))
    return gates


def simulated_terms(study: Study, sites: Iterable[str]) -> Terms:
    roster = hashlib.sha256(json.dumps(list(sites)).encode()).hexdigest()
    return Terms(study=study_hash(study), roster=roster, run=secrets.token_hex(16))


def federate(
    study: Study, sites: Mapping[str, Records], job: Callable[[Federation, Checkpoint], T], *, device: str = "cpu"
) -> T:
    """The result of `job`, done inside the ServerApp with one node for each of `sites`."""
    gates, terms = simulated_gates(study, sites, device), simulated_terms(study, sites)
    grid = InProcessGrid(client_app(lambda context: gates[int(context.node_config["partition-id"])]), len(gates))
    results: list[T] = []
    app = server_app(
        lambda grid, _: (Federation(study, terms, Courier(grid, name_nodes(grid, terms))), Checkpoint()),
        lambda federation, checkpoint: results.append(job(federation, checkpoint)),
    )
    app(grid, grid.server_context())
    return results[0]
