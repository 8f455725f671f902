"""The sites of a study as the coordinator sees them: something that answers a question with a sum."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from surlon.core.errors import NonFiniteError, RunError, UserError
from surlon.core.lockstep import in_next_trip
from surlon.features.question import Question
from surlon.protocol import fixed_point
from surlon.protocol.codes import MEANINGS, Code
from surlon.protocol.messages import MAX_BYTES, RECORDS, Greeting, Header, Kind, Reply, Request, Terms
from surlon.study.schema import Study
from surlon_server.transport import Transport, body_of

if TYPE_CHECKING:
    from surlon.estimation.site_figures import FiguresRequest, SiteFigures
    from surlon.models.fitted import FittedModel

_SHARED_BYTES = MAX_BYTES // 4
"""The most that requests add up to, or their answers, if they share a trip. The coordinator holds every site's."""
_MENDABLE = {
    Code.VERSION,
    Code.TOO_LARGE,
    Code.NOT_APPROVED,
    Code.ROSTER_CHANGED,
    Code.POLICY,
    Code.QUOTA,
    Code.DATA_CHANGED,
    Code.IMPLAUSIBLE,
    Code.BUDGET,
}


class Federation:
    def __init__(
        self,
        study: Study,
        terms: Terms,
        transport: Transport,
        greetings: Mapping[str, Greeting] | None = None,
        began_with: Sequence[str] = (),
    ) -> None:
        """Real sites must just have given their `greetings`, for this run if it has begun."""
        self._study = study.at_sites(transport.nodes)
        self._terms = terms
        self._transport = transport
        self.sites = tuple(transport.nodes)
        self.began_with = tuple(began_with) or self.sites
        """More than `sites`, if some have left a private run."""
        self._greetings = dict(greetings or {})
        self._number = max((said.unused for said in self._greetings.values()), default=0)
        """The number of the next question. No site has used it, whatever the coordinator has forgotten."""

    def ask(self, question: Question, /) -> NDArray[np.float64]:
        """The sum of the sites' answers. Questions that are asked `together` share a round trip."""
        name, shape = type(question).__name__, question.shape(self._study)
        size = fixed_point.encoded_size(math.prod(shape), question.wide)
        request = Request(Header(terms=self._terms, kind="question", question=name), *question.pack())
        if size > MAX_BYTES:
            raise _too_large(f"The answer to {name}", size)
        if not request.is_finite():
            raise NonFiniteError(f"{name} holds a number that is not finite.")
        replies = self._answers(request, size)
        for site, reply in replies.items():
            if len(reply.blob) != size:
                raise RunError(
                    f"The reply of site {site} is refused: {name} takes {size} bytes, not {len(reply.blob)}."
                )
        total = reduce(fixed_point.add, (fixed_point.from_bytes(r.blob, question.wide) for r in replies.values()))
        try:
            return fixed_point.decode(total, len(self.sites)).reshape(shape)
        except ValueError as error:
            raise RunError(
                f"The answers to {name} do not add up, because {error}: a site's keys are not those with which the "
                "study was approved."
            ) from error

    def own_figures(self, request: "FiguresRequest") -> dict[str, "SiteFigures | None"]:
        """Each site's figures on its own patients, or None where it withholds them."""
        from surlon.estimation.site_figures import SiteFigures

        replies = self._send("figures", *request.pack())
        given = {site: body_of(site, reply, SiteFigures) for site, reply in replies.items() if reply.code is Code.OK}
        return {site: given.get(site) for site in self.sites}

    def epsilon_left(self) -> dict[str, float]:
        """What each real site's cap still allows, in a private study. A site that cannot pay for the study refuses."""
        return {site: said.epsilon_left for site, said in self._greet().items() if said.epsilon_left is not None}

    def with_scans_found(self, study: Study) -> Study:
        """`study`, with `[scans] method = "auto"` standing for what the sites have found in their files."""
        if study.data.images and study.scans.is_undecided:
            found = {site: said.scan_method for site, said in (self._greetings or self._greet()).items()}
            if len(set(found.values())) > 1:
                raise UserError(
                    "The sites hold different kinds of scans "
                    f"({', '.join(f'{site}: {way}' for site, way in found.items())}). Set [scans] method, and have "
                    "every site approve the study again."
                )
            self._study = self._study.with_scans_found(found[self.sites[0]])
            return self._study
        return study

    def first_method(self) -> bool:
        """Whether 0.1.0 began this private study at any site. A site that cannot pay for the study refuses."""
        return any(said.first_method for said in (self._greetings or self._greet()).values())

    def deliver(self, model: "FittedModel") -> None:
        """Give every site the final model."""
        self._send("model", *model.pack())

    def close(self) -> None:
        """End the run. The sites drop its stored answers and take no more of its questions."""
        self._send("close")

    def _send(self, kind: Kind, description: str = "", blob: bytes = b"") -> dict[str, Reply]:
        return self._answers(Request(Header(terms=self._terms, kind=kind), description, blob))

    def _answers(self, request: Request, answer_size: int = 0) -> dict[str, Reply]:
        if request.size > MAX_BYTES:
            raise _too_large(_subject(request), request.size)
        replies = in_next_trip(self._exchange, (request, max(request.size, answer_size)))
        raise_refusals({site: reply.code for site, reply in replies.items()}, _subject(request))
        return replies

    def _exchange(self, sized: list[tuple[Request, int]]) -> list[dict[str, Reply]]:
        return [replies for requests in _messages(sized) for replies in self._round_trip(requests)]

    def _round_trip(self, requests: list[Request]) -> list[dict[str, Reply]]:
        """Each question gets a number of its own, and so a mask. Those of earlier trips are never asked again."""
        settled, epochs = self._number, self._epochs()
        heard = dict(self._transport.round_trip([self._numbered(request, settled) for request in requests]))
        if any(reply.code is Code.RESTORED for own in heard.values() for reply in own):
            self._greet()
            if self._epochs() != epochs:
                return self._round_trip(requests)
        return [{site: heard[site][place] for site in self.sites} for place in range(len(requests))]

    def _numbered(self, request: Request, settled: int) -> Request:
        if request.header.kind != "question":
            return request
        header = request.header.replace(number=self._number, settled=settled, epochs=self._epochs())
        self._number += 1
        return replace(request, header=header)

    def _greet(self) -> dict[str, Greeting]:
        self._greetings = greet_all(self._transport, self._study, self._terms)
        return self._greetings

    def _epochs(self) -> tuple[str, ...]:
        return tuple(said.epoch for said in self._greetings.values() if said.epoch)


def _messages(sized: list[tuple[Request, int]]) -> Iterator[list[Request]]:
    """The requests in order, with as many in each message as fit."""
    requests: list[Request] = []
    total = 0
    for request, size in sized:
        if requests and (total + size > _SHARED_BYTES or len(requests) == len(RECORDS)):
            yield requests
            requests, total = [], 0
        requests.append(request)
        total += size
    yield requests


def _subject(request: Request) -> str:
    return request.header.question or f"The {request.header.kind} message"


def greet_all(transport: Transport, study: Study, terms: Terms | None = None) -> dict[str, Greeting]:
    heard = dict(transport.greet(study, terms))
    raise_refusals({site: said for site, said in heard.items() if isinstance(said, Code)}, "The study")
    return {site: said for site in transport.nodes if isinstance(said := heard[site], Greeting)}


def raise_refusals(codes: Mapping[str, Code], subject: str) -> None:
    """Raise an error that names every site that did not answer, and why."""
    refusals = {site: code for site, code in codes.items() if code not in (Code.OK, Code.WITHHELD)}
    if not refusals:
        return
    lines = [f"{subject} was refused."] + [f"Site {site} ({code}): {MEANINGS[code]}" for site, code in refusals.items()]
    kinds = set(refusals.values())
    if kinds <= {Code.NON_FINITE, Code.OVERFLOW}:
        raise NonFiniteError("\n".join(lines))
    raise (UserError if kinds & _MENDABLE else RunError)("\n".join(lines))


def _too_large(subject: str, size: int) -> UserError:
    return UserError(
        f"{subject} takes {size / 2**20:.0f} MiB, and a message holds at most {MAX_BYTES // 2**20} MiB. "
        "Use a smaller model or a coarser time grid."
    )
