"""Harmonisation gives the coordinator no site's mean features, and leaves each site's effect at that site."""

import numpy as np
import pandas as pd
import pytest

import surlon
from benchmarks.scanners import Hospitals
from disclosure.test_at_a_site import Sites
from disclosure.totals import of_kind, overheard
from surlon.features.design import Design
from surlon.features.scanners import patient_values
from surlon.features.workspace import Workspace
from surlon.questions import scanner_sums
from surlon_sim import simulate
from training.test_harmonisation import FILES, STUDY, as_table

HOSPITALS = Hospitals((60, 50, 40), signal=1.5, scanner=1)


@pytest.mark.parametrize("weakened", [True, False], ids=["weakened", "default"])
def test_three_sites_means_from_the_totals(weakened, monkeypatch):
    """The coordinator is granted each site's size and outcomes. The weakened question has a block for each column."""
    if weakened:
        for module in ("questions.scanner_sums", "estimation.harmonisation"):
            monkeypatch.setattr(
                f"surlon.{module}.blocks_of", lambda design: list(np.arange(design.scan_columns.sum() + 3)[:, None])
            )
    records = HOSPITALS.patients()
    question, total = of_kind(overheard(STUDY, records), scanner_sums.ScannerSums)[1]
    site, design = Workspace(STUDY, records), Design(STUDY, question.scaling)
    values = [own - question.centre for _, own in patient_values(site, question.null, design.of_rows(site))]
    sizes, means = np.array(list(map(len, values))), np.array([own.mean(0) for own in values])
    # Two contrasts between the sites describe a column: along their outcomes, which is released, and across.
    across = np.cross(np.sqrt(sizes), np.sqrt(sizes) * means[:, -1])
    true = np.abs(across * np.sqrt(sizes) @ means[:, :-1]) / np.linalg.norm(across)

    (columns, blocks), guess = question.split(total), np.zeros(len(true))
    along = columns.between**2 / blocks.between_squares[-1]
    for block, squares in zip(scanner_sums.blocks_of(design)[:-3], blocks.between_squares, strict=False):
        guess[block] = np.sqrt(max(squares - along[block].sum(), 0) / len(block))
    recovered = np.isclose(guess, true, rtol=0.05).mean()
    assert recovered > 0.99 if weakened else recovered < 0.15


def test_each_real_site_keeps_its_own_rounded_effect_and_the_coordinator_none(tmp_path):
    table, sites = as_table(HOSPITALS.patients(), tmp_path), Sites(tmp_path)
    parts = [own for _, own in table.groupby("hospital")]
    for own, path in zip(parts, sites.tables.values(), strict=True):
        own.drop(columns="hospital").to_csv(path, index=False)
    sites.approve(FILES)
    deployed, simulated = sites.run(FILES), simulate(FILES, data=table)
    assert deployed.summary.evaluation == simulated.summary.evaluation
    scaling = deployed.model.predictor.scaling
    assert scaling.harmonisation is None and not scaling.scanner_effects.shifts

    for own, folder in zip(parts, sites.folders.sites.values(), strict=True):
        model = surlon.load_model(next(folder.results.glob("*/model")))
        (shift,) = model.predictor.scaling.scanner_effects.shifts.values()
        assert model.predictor.scaling.harmonisation is None and (128 * shift).is_integer()
        pd.testing.assert_frame_equal(model.predict(own.drop(columns="hospital")), simulated.model.predict(own))
