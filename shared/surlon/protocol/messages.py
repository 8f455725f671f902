"""Requests and replies, as the three fields that a Flower record carries."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import Field, ValidationError

from surlon.core.bundle import Bundle
from surlon.protocol.codes import Code, Refusal
from surlon.study.hashing import study_hash
from surlon.study.scans import Method
from surlon.study.schema import Study

PROTOCOL_VERSION = 1
MESSAGE_TYPE = "query"
RECORD = "surlon"
RECORDS = (RECORD, *(f"{RECORD} {place}" for place in range(2, 33)))
"""The names of a message's requests, in the order in which they are answered, and of their replies."""
MAX_BYTES = 64 * 2**20
"""The most that one message may hold."""
MAX_HTTP_BYTES = MAX_BYTES + 2**20
HOLD_SECONDS = 5
"""How long the SuperLink keeps a site's call for messages open while it has none."""

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Epoch = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Kind = Literal["offer", "greet", "question", "figures", "model", "close"]
Fields = dict[str, str | bytes]
Body = TypeVar("Body", bound=Bundle)


class Terms(Bundle):
    """What a run is bound to."""

    study: Digest
    roster: Digest
    run: RunId

    @classmethod
    def before_a_run(cls, study: Study) -> Self:
        return cls(study=study_hash(study), roster="0" * 64, run="0" * 32)


class Header(Bundle):
    version: int = PROTOCOL_VERSION
    terms: Terms
    kind: Kind
    question: str = Field("", pattern=r"^[A-Za-z0-9_]{0,80}$")
    """The question's name in the catalogue."""
    number: int = Field(0, ge=0, lt=2**62)
    """The question's place in its run. Each number has one mask."""
    settled: int = Field(0, ge=0, lt=2**62)
    """No number below this one will be asked again."""
    epochs: tuple[Epoch, ...] = ()
    """Of the sites that have been restored from a backup."""


class Greeting(Bundle):
    """A site's reply to `greet`: who it is, and with whom it approved the study."""

    site: str
    sites: tuple[str, ...]
    roster: Digest = "0" * 64
    """Of those sites, with the keys that were approved."""
    epsilon_left: float | None = None
    """Under the site's cap, for a private study."""
    first_method: bool = False
    """Whether 0.1.0 charged the study, so that the site's stored answers belong to that release's method."""
    scan_method: Method = "intensity"
    """How the site's scans are prepared."""
    epoch: Epoch | None = None
    """Begun when the site was last restored from a backup."""
    unused: int = Field(0, ge=0, lt=2**61)
    """The site has neither answered nor closed this number of the run, or any higher."""


@dataclass(frozen=True)
class Request:
    header: Header
    description: str = ""
    blob: bytes = b""

    def fields(self) -> Fields:
        return {"head": self.header.model_dump_json(), "description": self.description, "blob": self.blob}

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        head, description, blob = _split(fields)
        try:
            header = Header.model_validate_json(head)
        except ValidationError as error:
            if _Versioned.of(head) not in (None, PROTOCOL_VERSION):
                raise Refusal(Code.VERSION) from error
            raise Refusal(Code.MALFORMED, "the header is malformed") from error
        if header.version != PROTOCOL_VERSION:
            raise Refusal(Code.VERSION)
        return cls(header, description, blob)

    def body(self, kind: type[Body]) -> Body:
        try:
            _require_finite_scalars(self.description)
            return kind.unpack(self.description, self.blob, finite=True)
        except (ValueError, RecursionError) as error:
            raise Refusal(Code.MALFORMED, f"not a valid {kind.__name__}: {str(error)[:500]!r}") from error

    @property
    def size(self) -> int:
        return len(self.description) + len(self.blob)

    def is_finite(self) -> bool:
        try:
            _require_finite_scalars(self.description)
        except ValueError:
            return False
        return all(np.isfinite(array).all() for array in safetensors.numpy.load(self.blob).values())

    @cached_property
    def digest(self) -> str:
        """A hash of what is asked."""
        digest = hashlib.sha256(json.dumps([self.header.kind, self.header.question, self.description]).encode())
        digest.update(self.blob)
        return digest.hexdigest()

    @property
    def binding(self) -> bytes:
        """What a mask is derived from. It holds the question, so sites that are asked different ones send noise."""
        header, terms = self.header, self.header.terms
        parts = PROTOCOL_VERSION, terms.study, terms.roster, terms.run, header.number, self.digest, *header.epochs
        return " ".join(map(str, parts)).encode()


@dataclass(frozen=True)
class Reply:
    code: Code
    description: str = ""
    blob: bytes = b""

    @property
    def size(self) -> int:
        return len(self.description) + len(self.blob)

    def fields(self) -> Fields:
        return {"head": self.code.value, "description": self.description, "blob": self.blob}

    @classmethod
    def parse(cls, fields: Mapping[str, object]) -> Self:
        head, description, blob = _split(fields)
        try:
            return cls(Code(head), description, blob)
        except ValueError as error:
            raise Refusal(Code.MALFORMED, "the reply's code is unknown") from error


class _Versioned(Bundle, extra="ignore"):
    """The one field that every version of the header has."""

    version: int

    @classmethod
    def of(cls, head: str) -> int | None:
        try:
            return cls.model_validate_json(head).version
        except ValidationError:
            return None


def _require_finite_scalars(description: str) -> None:
    def check(number: str) -> None:
        if not math.isfinite(float(number)):
            raise ValueError("a number is not finite")

    json.loads(description, parse_float=check, parse_constant=check)


def _split(fields: Mapping[str, object]) -> tuple[str, str, bytes]:
    head, description, blob = (fields.get(name) for name in ("head", "description", "blob"))
    if not (isinstance(head, str) and isinstance(description, str) and isinstance(blob, bytes)):
        raise Refusal(Code.MALFORMED, "a field is missing or of the wrong type")
    if len(head) > 2**15 or len(description) + len(blob) > MAX_BYTES:
        raise Refusal(Code.TOO_LARGE)
    return head, description, blob
