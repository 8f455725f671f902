"""The coordinator's Prometheus metrics. None of them is about a patient."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from surlon_server.certificates import expiry
from surlon_server.folder import ServerFolder
from surlon_server.link.presence import connected_sites
from surlon_server.progress import all_progress

_SHOWN_FOR = 7 * 24 * 3600
_RUN = ["study", "run"]


class CoordinatorCollector(Collector):
    def __init__(self, folder: ServerFolder) -> None:
        self._folder = folder

    def collect(self) -> Iterator[Metric]:
        expires = expiry(self._folder.identity.read_text("ascii")).timestamp()
        yield GaugeMetricFamily("surlon_certificate_expiry_timestamp_seconds", "When the certificate expires.", expires)
        up = GaugeMetricFamily("surlon_site_up", "Whether an enrolled site is connected.", labels=["site"])
        for site, connected in connected_sites(self._folder).items():
            up.add_metric([site], connected)
        yield up
        yield from self._runs()

    def _runs(self) -> tuple[Metric, ...]:
        running = GaugeMetricFamily("surlon_run_running", "1 until a run finishes or stops on an error.", labels=_RUN)
        step = GaugeMetricFamily("surlon_run_step", "The step within the run's stage.", labels=[*_RUN, "stage"])
        loss = GaugeMetricFamily("surlon_run_loss", "The latest pooled loss.", labels=_RUN)
        last = GaugeMetricFamily("surlon_run_last_trip_timestamp_seconds", "When all last answered.", labels=_RUN)
        waiting = GaugeMetricFamily("surlon_run_waiting", "A site that holds the run up.", labels=[*_RUN, "site"])
        trips = SummaryMetricFamily("surlon_run_trip_seconds", "Round trips to the sites.", labels=_RUN)
        traffic = CounterMetricFamily("surlon_run_bytes", "Bytes of messages.", labels=[*_RUN, "direction"])
        errors = CounterMetricFamily("surlon_run_errors", "Refusals by a site.", labels=[*_RUN, "site", "code"])
        for run in all_progress(self._folder):
            if run.last_trip_at < time.time() - _SHOWN_FOR:
                continue
            labels = [run.study, run.run[:12]]
            running.add_metric(labels, run.state == "running")
            step.add_metric([*labels, run.stage], run.step)
            if run.loss is not None:
                loss.add_metric(labels, run.loss)
            last.add_metric(labels, run.last_trip_at)
            for site in run.waiting_for:
                waiting.add_metric([*labels, site], 1)
            trips.add_metric(labels, run.trips, run.trip_seconds)
            traffic.add_metric([*labels, "sent"], run.bytes_sent)
            traffic.add_metric([*labels, "received"], run.bytes_received)
            for site, codes in run.errors.items():
                for code, count in codes.items():
                    errors.add_metric([*labels, site, code], count)
        return running, step, loss, last, waiting, trips, traffic, errors
