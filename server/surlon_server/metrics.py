"""The coordinator's Prometheus metrics. None of them is about a patient."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from surlon.core.errors import UserError
from surlon.service.tls import authority_expiry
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
        for part in (self._certificates, self._sites, self._runs):
            # The health checks report a damaged file, and their metric must still get out.
            with suppress(UserError, OSError, ValueError, sqlite3.DatabaseError):
                yield from part()

    def _certificates(self) -> Iterator[Metric]:
        expires = expiry(self._folder.identity.read_text("ascii")).timestamp()
        yield GaugeMetricFamily("surlon_certificate_expiry_timestamp_seconds", "When the certificate expires.", expires)
        expires = authority_expiry(self._folder.federation().ca).timestamp()
        yield GaugeMetricFamily("surlon_authority_expiry_timestamp_seconds", "When its authority expires.", expires)

    def _sites(self) -> Iterator[Metric]:
        up = GaugeMetricFamily("surlon_site_up", "Whether an enrolled site is connected.", labels=["site"])
        for site, connected in connected_sites(self._folder).items():
            up.add_metric([site], connected)
        yield up

    def _runs(self) -> tuple[Metric, ...]:
        running = GaugeMetricFamily("surlon_run_running", "1 until a run finishes or stops on an error.", labels=_RUN)
        halted = GaugeMetricFamily("surlon_run_halted", "An unfinished run that has no process.", labels=_RUN)
        step = GaugeMetricFamily("surlon_run_step", "The step within the run's stage.", labels=[*_RUN, "stage"])
        loss = GaugeMetricFamily("surlon_run_loss", "The latest pooled loss.", labels=_RUN)
        last = GaugeMetricFamily("surlon_run_last_trip_timestamp_seconds", "When all last answered.", labels=_RUN)
        waiting = GaugeMetricFamily("surlon_run_waiting", "A site that holds the run up.", labels=[*_RUN, "site"])
        trips = SummaryMetricFamily("surlon_run_trip_seconds", "Round trips to the sites.", labels=_RUN)
        traffic = CounterMetricFamily("surlon_run_bytes", "Bytes of messages.", labels=[*_RUN, "direction"])
        errors = CounterMetricFamily("surlon_run_errors", "Refusals by a site.", labels=[*_RUN, "site", "code"])
        for run in all_progress(self._folder):
            # A run may wait for a site for longer than that, and its alert must last.
            if not (has_process := run.has_process) and run.last_trip_at < time.time() - _SHOWN_FOR:
                continue
            labels = [run.study, run.run[:12]]
            running.add_metric(labels, run.state == "running")
            halted.add_metric(labels, run.state != "finished" and not has_process)
            step.add_metric([*labels, run.stage], run.step)
            if run.loss is not None:
                loss.add_metric(labels, run.loss)
            last.add_metric(labels, run.last_trip_at)
            for site in run.waiting_for if has_process else ():
                waiting.add_metric([*labels, site], 1)
            trips.add_metric(labels, run.trips, run.trip_seconds)
            traffic.add_metric([*labels, "sent"], run.bytes_sent)
            traffic.add_metric([*labels, "received"], run.bytes_received)
            for site, codes in run.errors.items():
                for code, count in codes.items():
                    errors.add_metric([*labels, site, code], count)
        return running, halted, step, loss, last, waiting, trips, traffic, errors
