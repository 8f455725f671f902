"""A site's Prometheus metrics. None of them is about a patient."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary

from surlon.protocol.codes import Code
from surlon.protocol.messages import Reply, Request


class SiteMetrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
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
