import numpy as np
import pytest

import surlon
from pictures.drawn import cohort, grainy, saved, study_of, tiny_encoder
from surlon_sim import simulate

SIDE = 64


@pytest.mark.parametrize("encoder", [False, True])
def test_a_map_points_to_the_corner_whose_grain_raises_the_risk(tmp_path, encoder):
    table = cohort(tmp_path, 90, lambda seed, risk: grainy(seed, (SIDE, SIDE), 1 + 0.25 * risk))
    scans = {"size": [8, 8]}
    if encoder:
        tiny_encoder(tmp_path / "encoder")
        scans["encoder"] = str(tmp_path / "encoder")
    model = simulate(study_of(scans, model={"kind": "cox", "patches": 2}), data=table).model
    picture = grainy(1000, (SIDE, SIDE), 0.9)
    picture[: SIDE // 2, SIDE // 2 :] = grainy(1001, (SIDE // 2, SIDE // 2), 1.5)
    new = table[:1].assign(picture=saved(tmp_path / "new.png", picture))
    found = surlon.explain(model, new, "p000", tmp_path / "out")
    effects = found.occlusion.by_region[0]
    assert effects.argmax() == 1 and effects[1] > 0 > np.delete(effects, 1).mean()
    assert found.contributions["contribution"][0] == pytest.approx(found.case.score, abs=0.35)
    assert (tmp_path / "out" / "effect_all_visits.png").exists()
