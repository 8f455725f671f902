"""A site's Prometheus metrics. None of them is about a patient."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from surlon.protocol.codes import Code
from surlon.protocol.messages import Reply, Request

_FOUND = {
    "certificate_expiry_timestamp_seconds": "When the certificate that the coordinator last showed expires.",
    "authority_expiry_timestamp_seconds": "When the authority that this site trusts expires.",
    "approval_expiry_timestamp_seconds": "When the approval of an unfinished study expires.",
    "study_warned": "Whether `site status` has a warning about the study.",
    "offers": "Studies that have been offered, and not approved.",
    "delta_spent": "δ charged by all studies.",
    "delta_left": "δ left under the site's cap.",
}


class SiteMetrics(Collector):
    def __init__(self) -> None:
        self._found: dict[str, Metric] = {}
        registry = self.registry = CollectorRegistry()
        registry.register(self)
        self.connected = Gauge("surlon_node_connected", "Whether the coordinator is reached.", registry=registry)
        self.link_errors = Counter("surlon_node_link_errors", "Failed calls, by cause.", ["cause"], registry=registry)
        self.answer_seconds = Summary("surlon_node_answer_seconds", "Time spent on questions.", registry=registry)
        self._step = Gauge("surlon_node_question_number", "The number of the latest question.", registry=registry)
        self._replies = Counter("surlon_node_replies", "Replies, by code.", ["code"], registry=registry)
        self._bytes = Counter("surlon_node_bytes", "Bytes of messages.", ["direction"], registry=registry)
        self.epsilon_spent = Gauge("surlon_node_epsilon_spent", "ε charged by all studies.", registry=registry)
        self.epsilon_left = Gauge("surlon_node_epsilon_left", "ε left under the site's cap.", registry=registry)
        # A series that starts at 1 shows no increase, so the first error would raise no alert.
        for code in Code:
            self._replies.labels(code.value)

    def note(self, request: Request | None, reply: Reply) -> None:
        self._replies.labels(reply.code.value).inc()
        self._bytes.labels("sent").inc(reply.size)
        if request:
            self._bytes.labels("received").inc(request.size)
            if request.header.kind == "question":
                self._step.set(request.header.number)

    def show(self, name: str, value: float) -> None:
        """Set a gauge that has no series until it is known. A time of 0 would look long expired."""
        self._found[name] = GaugeMetricFamily(f"surlon_node_{name}", _FOUND[name], value)

    def show_by_study(self, name: str, values: Mapping[str, float]) -> None:
        """Replace all of a gauge's series, so that a study that has ended leaves none behind."""
        gauge = GaugeMetricFamily(f"surlon_node_{name}", _FOUND[name], labels=["study"])
        for study, value in values.items():
            gauge.add_metric([study[:12]], value)
        self._found[name] = gauge

    def collect(self) -> Iterator[Metric]:
        yield from list(self._found.values())
