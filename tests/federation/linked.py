"""Real folders at both ends, with a link that is a function call."""

from functools import partial
from types import SimpleNamespace

from privacy.made_up import table
from surlon.protocol.messages import Request
from surlon_client import approve, init_site, join
from surlon_client.app import client_app
from surlon_client.folder import SiteFolder
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics
from surlon_server import enrol, run_deployed
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.loopback import LoopbackFederation


class Killed(BaseException):
    pass


class Linked:
    def __init__(self, root, names, patch):
        self.root, self.hospitals, self.exchanged, self.before = root, {}, [], lambda site, request: None
        self.folders = LoopbackFederation(root, {name: self._table(name) for name in names})
        self.server, self.sites = self.folders.server, self.folders.sites
        patch.setattr("surlon.reports.site.write_site_report", lambda *arguments: None)
        for module in ("deployed", "offering"):
            patch.setattr(f"surlon_server.{module}.LinkGrid", lambda folder: _Grid(self))

    def _table(self, name):
        table(200, ord(name[0])).to_csv(path := self.root / f"{name}.csv", index=False)
        return path

    def enrol(self, name):
        self.sites[name] = SiteFolder(self.root / name)
        init_site(self.sites[name].path, name, self._table(name))
        enrol(self.server.path, [self.sites[name].request_file])
        for site in self.sites.values():
            join(site.path, self.server.federation_file, lambda _: True)

    def approve(self, study, names=None):
        for name in names or self.sites:
            approve(self.sites[name].path, study, lambda _: True, trust_coordinator=True)

    def run(self, study, out="run", until=None):
        """With `until`, the coordinator dies as soon as the first site has answered the question of that number."""
        earlier = len(self.exchanged)

        def die(site, request):
            if any(asked.header.number == until for _, asked, _ in self.exchanged[earlier:]):
                raise Killed

        before = self.before
        self.before = before if until is None else die
        try:
            return run_deployed(self.server.path, study, self.root / out)
        except Killed:
            return None
        finally:
            self.before = before

    def stop(self, *names):
        for name in names or list(self.hospitals):
            self.hospitals.pop(name).shut_down()

    def close(self):
        self.stop()

    def handle(self, name, fields):
        self.before(name, request := Request.parse(fields))
        if name not in self.hospitals:
            self.hospitals[name] = Hospital(self.sites[name], SiteMetrics())
        self.exchanged.append((name, request, reply := Gate(self.hospitals[name]).handle(fields)))
        return reply

    def masks_used_twice(self):
        covered = {}
        for site, request, reply in self.exchanged:
            if request.header.kind == "question" and reply.blob:
                covered.setdefault((site, request.binding), set()).add(reply.blob)
        return [mask for mask, answers in covered.items() if len(answers) > 1]


class _Grid(InProcessGrid):
    def __init__(self, linked):
        names = [site.name for site in linked.server.federation().sites]
        gates = [SimpleNamespace(handle=partial(linked.handle, name)) for name in names]
        super().__init__(client_app(lambda context: gates[partition_of(context)]), len(names))
        self.sites = dict(zip(names, self.get_node_ids(), strict=True))

    def get_nodes(self):
        return []

    def close(self):
        pass
