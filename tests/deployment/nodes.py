"""A site's node in a thread of the test, which starts in no time."""

from concurrent.futures import Future
from contextlib import closing, contextmanager
from threading import Thread

from flwr.app import Message, RecordDict

from surlon.service.health import Health
from surlon_client.metrics import SiteMetrics
from surlon_client.node import Node
from surlon_sim.loopback import wait_until


def echo(message, _):
    return Message(RecordDict(), reply_to=message)


class Served(Future):
    """Done once the node has ended."""

    def __init__(self):
        super().__init__()
        self.metrics = SiteMetrics()

    def await_connection(self):
        self._await("surlon_node_connected")

    def await_error(self, stage):
        self._await("surlon_node_link_errors_total", cause=stage.value)

    def _await(self, metric, **labels):
        wait_until(lambda: self.done() or self.metrics.registry.get_sample_value(metric, labels), metric, 40)
        assert not self.done(), self.exception()


@contextmanager
def serving(site, app=echo):
    served = Served()

    def serve():
        try:
            served.set_result(node.serve(app))
        except Exception as error:
            served.set_exception(error)

    with closing(Node(site, served.metrics, Health(["link"], site.state))) as node:
        Thread(target=serve, daemon=True).start()
        yield served
