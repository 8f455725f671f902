"""Writes a folder like tests/formats/stored with this release: `python tests/formats/write.py NEW_FOLDER`.

Those files stand for what users have on their disks. Once a format is released, never write its files again.
The patients are made up, and the keys guard nothing.
"""

import json
import shutil
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import surlon
from surlon.protocol.messages import Terms
from surlon.protocol.roster import roster_hash
from surlon.questions.follow_up import CountCohort, LifeTable
from surlon.study.hashing import study_hash
from surlon_client.app import client_app
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics
from surlon_server.federation import Federation
from surlon_server.run import run_study
from surlon_server.stored_checkpoint import StoredCheckpoint
from surlon_server.transport import Transport
from surlon_sim import compare, simulate
from surlon_sim.comparison.variants import crossed
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.loopback import LoopbackFederation, edit_toml

STORED = Path(sys.argv[-1])
STUDY = """\
name = "stored"

[data]
path = "data/visits.csv"
patient = "id"
visit_time = "month"
time = "followup"
event = "event"
time_unit = "months"
image = "scan"
numeric = ["age"]
categorical = { sex = ["f", "m"] }
include = { age = { min = 55 } }

[scans]
size = [8, 8]

[model]
width = 4
patches = 2

[prediction]
landmarks = [6]
horizons = [12, 24]

[training]
max_steps = 5

[privacy]
epsilon = 8
expected_patients = 2000
bounds = { age = [40, 100] }
image_bounds = [-4, 4]
train_network = true
"""


class Interrupted(Exception):
    pass


def write_patients(folder, patients=64, with_scans=3):
    folder.mkdir()
    random, rows = np.random.default_rng(0), []
    for index in range(patients):
        age = round(random.normal(70, 8) if index < patients - 1 else 50)
        outcome = round(7 + random.exponential(25) / np.exp((age - 70) / 12)), int(index % 4 > 0)
        for month in (0, 6):
            scan = f"{index}-{month}.npy" if index < with_scans else ""
            if scan:
                np.save(folder / scan, random.normal(size=(8, 8)).astype(np.float32))
            rows.append((f"p{index:02}", month, *outcome, age + month / 12, "fm"[index % 2], scan))
    columns = ["id", "month", "followup", "event", "age", "sex", "scan"]
    pd.DataFrame(rows, columns=columns).to_csv(folder / "visits.csv", index=False)


def write_model(study, scratch):
    """A private study's model has both a linear score and a network, whatever the patients."""
    model = simulate(study, scratch / "run", device="cpu").model
    shutil.copytree(scratch / "run" / "model", STORED / "model")
    shutil.copy(scratch / "run" / "privacy.json", STORED)
    predictions = surlon.predict(model, study.data.path, landmark=6, horizons=[12, 24])
    return {"predictions": predictions[["risk_score", "survival"]].head(12).to_numpy(float).tolist()}


def write_cell(study, scratch):
    plain = study.with_settings(privacy={"epsilon": None, "train_network": None}, training={"penalizer": 0.1})
    found = compare(plain, crossed(plain, ["cox"], [], ["table"]), scratch / "compared", folds=2, device="cpu")
    cell = min((scratch / "compared").glob("cells-*/*.json"))
    (folder := STORED / "compared" / cell.parent.name).mkdir(parents=True)
    shutil.copy(cell, folder)
    return {"cell": cell.stem, "c_indices": found.metrics.query("metric == 'harrell_c'")["value"].dropna().tolist()}


def write_interrupted_run(study, scratch):
    """One of three sites, and the checkpoint, after two answers of which the coordinator has stored one."""
    folders = LoopbackFederation(scratch, dict.fromkeys(["east", "north", "west"], study.data.path))
    folders.approve(study)
    north, members = folders.sites["north"], folders.server.federation().sites
    terms, heard = Terms(study=study_hash(study), roster=roster_hash(members), run="1" * 32), {}

    class Listening(Transport):
        def round_trip(self, requests):
            (request,), replies = requests, dict(super().round_trip(requests))
            heard[request.header.question] = replies["north"][0].blob.hex()
            if request.header.question == LifeTable.__name__:
                raise Interrupted
            yield from replies.items()

    with ExitStack() as stack:
        hospitals = [Hospital(site, SiteMetrics()) for site in folders.sites.values()]
        for hospital in hospitals:
            stack.callback(hospital.shut_down)
        grid = InProcessGrid(client_app(lambda context: Gate(hospitals[partition_of(context)])), len(hospitals))
        federation = Federation(
            study, terms, Listening(grid, dict(zip(folders.sites, grid.get_node_ids(), strict=True)))
        )
        checkpoint = stack.enter_context(closing(StoredCheckpoint(STORED / "checkpoint.sqlite")))
        totals, ask = {}, federation.ask
        federation.ask = lambda question: totals.setdefault(type(question), ask(question))
        with suppress(Interrupted):
            run_study(study, federation, checkpoint, None)
    edit_toml(north.settings_file, data={"main": {"path": "../data/visits.csv"}})
    shutil.copytree(north.path, STORED / "site", ignore=shutil.ignore_patterns("results"))
    return {
        "terms": terms.model_dump(),
        "site_fingerprint": north.member().fingerprint,
        "federation_fingerprint": folders.server.federation().fingerprint,
        "masked_life_table": heard[LifeTable.__name__],
        "in_the_cohort": np.rint(totals[CountCohort][0, -2:]).tolist(),
    }


if __name__ == "__main__":
    STORED.mkdir()
    (STORED / "study.toml").write_text(STUDY, encoding="utf-8")
    write_patients(STORED / "data")
    expected = {}
    for write in (write_model, write_cell, write_interrupted_run):
        with TemporaryDirectory() as scratch:
            expected |= write(surlon.load_study(STORED / "study.toml"), Path(scratch))
    (STORED / "expected.json").write_text(json.dumps(expected, indent=1) + "\n", encoding="utf-8")
