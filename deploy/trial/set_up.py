"""Sets up the three-hospital trial: `set_up.py ROOT HOST PORT MONITORING_ADDRESS`.

It plays every operator's part and confirms everything unseen, which no real federation should.
"""

import sys
from pathlib import Path

import tomli_w

from surlon_client import approve, init_site, join
from surlon_server import enrol, init_server
from surlon_sim.cohorts.paper import paper_cohort, paper_study
from surlon_sim.loopback import write_three_hospitals


def set_up(root: Path, host: str, port: int, monitoring: str) -> None:
    server, study = root / "coordinator" / "coordinator", root / "coordinator" / "study.toml"
    if study.exists():
        return
    tables = write_three_hospitals(paper_cohort(), root)
    sites = {name: root / name / "site" for name in tables}
    init_server(server, host, port, monitoring_listen=monitoring)
    for name, table in tables.items():
        init_site(sites[name], f"hospital-{name}", table, monitoring_listen=monitoring)
    enrol(server, [site / "request.json" for site in sites.values()])
    for site in sites.values():
        join(site, server / "federation.json", lambda _: True)
        approve(site, paper_study(), lambda _: True, trust_coordinator=True)
    study.write_text(tomli_w.dumps(paper_study().model_dump(mode="json", exclude_defaults=True)))


if __name__ == "__main__":
    set_up(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])
