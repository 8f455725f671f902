"""A frozen encoder: its features, its hash, where it is found, and what is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from safetensors.torch import load_file, save_file

import surlon
from data.made_up import save_volume
from pictures.drawn import agreement, cohort, grainy, saved, study_of, tiny_encoder
from surlon import UserError
from surlon.data.scans import encoder_files
from surlon.data.scans.descriptors import describe_slices, local_descriptors, prepare_picture
from surlon.protocol.messages import Terms
from surlon.protocol.roster import roster_hash
from surlon.study.hashing import study_hash
from surlon_client import approve
from surlon_client.app import client_app
from surlon_client.gate import Gate
from surlon_client.hospital import Hospital
from surlon_client.metrics import SiteMetrics
from surlon_server.run import run_study
from surlon_sim import simulate
from surlon_sim.grid import InProcessGrid, partition_of
from surlon_sim.in_process import coordinate
from surlon_sim.loopback import LoopbackFederation

QUICK = {"model": {"kind": "cox", "patches": 1}, "training": {"penalizer": 1, "l1_ratio": 0}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.delenv("SURLON_ENCODER", raising=False)
    tiny_encoder(tmp_path / "encoder")
    return tmp_path / "encoder"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return cohort(tmp_path_factory.mktemp("grains"), 60)


def with_encoder(place, scans=None, **tables):
    scans = {"method": "pictures", "size": [8, 8], "encoder": str(place)} | (scans or {})
    return study_of(scans, **QUICK | tables)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_features_are_the_models_own(folder, tmp_path):
    settings, picture = with_encoder(folder).scans, grainy()
    pixels = torch.tensor((picture / 255 - [0.4, 0.5, 0.6]) / [0.1, 0.2, 0.3]).permute(2, 0, 1)[None].float()
    with torch.no_grad():
        tokens = tiny_encoder(tmp_path / "same")(pixels).last_hidden_state[0].numpy()
    path = saved(tmp_path / "one.png", picture)
    found = prepare_picture(path, settings).descriptors[-settings.encoder_width :]
    np.testing.assert_allclose(found, np.append(tokens[1:].mean(0), tokens[0]), atol=1e-5)
    places, whole = np.hsplit(local_descriptors(path, settings, 3)[:, -16:], 2)
    np.testing.assert_allclose(places, tokens[1:], atol=1e-5)
    assert np.isnan(whole).all()

    cuts = [(picture[..., at] / 255).astype(np.float32) for at in range(2)]
    each = [prepare_picture(saved(path, picture[..., at]), settings).descriptors[-16:] for at in range(2)]
    np.testing.assert_allclose(describe_slices(lambda: cuts, settings), np.mean(each, axis=0), atol=1e-5)


def test_a_convolutional_encoder_without_preprocessing(tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic")
    ResNetForImageClassification(config).save_pretrained(tmp_path, max_shard_size=2000)
    settings = with_encoder(tmp_path).scans
    local = local_descriptors(path := saved(tmp_path / "one.png", grainy()), settings, 1)
    assert settings.encoder_width == 6 and len(list(tmp_path.glob("*.safetensors"))) > 1
    np.testing.assert_allclose(local[0], prepare_picture(path, settings).descriptors, atol=1e-5)


def test_dinov2_gives_the_same_features_on_any_threads(tmp_path):
    try:
        settings = with_encoder("facebook/dinov2-small").scans
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    paths, before = [saved(tmp_path / f"{at}.png", grainy(at)) for at in range(2)], torch.get_num_threads()
    alone = [prepare_picture(path, settings).descriptors for path in paths]
    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(2) as pool:
            together = [scan.descriptors for scan in pool.map(prepare_picture, paths, [settings] * 2)]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    np.testing.assert_array_equal(alone, together)
    assert settings.encoder_width == 768 and not np.allclose(alone[0][-768:], alone[1][-768:], atol=0.1)


def test_one_study_wherever_the_encoder_lies(folder, tmp_path, monkeypatch):
    study = with_encoder(folder)
    keys = study.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    keys["scans"] = {"method": "pictures", "size": [8, 8], "encoder": "encoder"}
    (tmp_path / "study.toml").write_text(tomli_w.dumps(keys))
    assert surlon.load_study(tmp_path / "study.toml").scans == study.scans

    cached = tmp_path / "hub" / "models--lab--tiny"
    shutil.copytree(folder, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: 1 / 0)
    assert study_hash(with_encoder("lab/tiny")) == study_hash(study)
    with pytest.raises(UserError, match=r"'lab/absent' is not a folder, and could not be downloaded.*SURLON_ENCODER"):
        with_encoder("lab/absent")
    (cached / "snapshots" / ("0" * 40) / "preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="could not be downloaded"):
        with_encoder("lab/tiny")
    with pytest.raises(UserError, match="is not on this machine"):
        encoder_files.encoder_files(study.scans.model_copy(update={"encoder": "lab/absent"}))
    monkeypatch.setenv("SURLON_ENCODER", str(folder))
    assert with_encoder("lab/absent") == study


@pytest.mark.parametrize("name", ["config.json", "preprocessor_config.json", "model.safetensors"])
def test_the_hash_covers_each_file(folder, name):
    study = with_encoder(folder)
    if name == "model.safetensors":
        tiny_encoder(folder, seed=1)
    else:
        (folder / name).write_text((folder / name).read_text().replace("1e-12", "0.1").replace("0.4", "0.5"))
    with pytest.raises(UserError, match=rf"{folder}/model.safetensors .* not the study's encoder.*Restore"):
        with_encoder(folder, {"encoder_sha256": study.scans.encoder_sha256})
    assert study_hash(surlon.load_study(study.with_settings(scans={"encoder": folder}))) != study_hash(study)


def _pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def _drop_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if "cls" not in name}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "is not a folder"),
        (_pickle, "Pickled weights"),
        (_drop_a_weight, "lacks 1 of the model's weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version 1"), "If the file is damaged"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot be read"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "not describe an image model"),
        (lambda folder: edit_config(folder, auto_map={"AutoModel": "own.Model"}), "code from elsewhere"),
        (lambda folder: edit_config(folder, _attn_implementation_internal="lab/kernel"), "code from elsewhere"),
        (lambda folder: edit_config(folder, backbone="resnet50"), "builds on another model"),
        (lambda folder: edit_config(folder, pretrained_cfg={}), "timm"),
        (lambda folder: edit_config(folder, model_type="unheard"), "no model type 'unheard'"),
        (lambda folder: edit_config(folder, hidden_size=16), "cannot be used as an image encoder"),
    ],
)
def test_a_bad_encoder_is_named(folder, spoil, cause):
    spoil(folder)
    with pytest.raises(UserError, match=cause) as error:
        with_encoder(folder)
    assert str(folder) in str(error.value)


def test_an_encoder_needs_its_library_and_a_reader(folder, monkeypatch):
    for tables, cause in (
        ({"data": {"image": None, "numeric": ["age"]}}, "the study has none"),
        ({"model": {"linear_path": False}}, "linear_path = false"),
        ({"model": {"kind": "fpca-cox"}}, "does not read"),
    ):
        with pytest.raises(UserError, match=cause):
            with_encoder(folder, **tables)
    monkeypatch.setattr(encoder_files, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r"pip install 'surlon\[encoder\]'"):
        with_encoder(folder)


def test_a_model_follows_its_encoder_and_notices_other_weights(folder, table, tmp_path, monkeypatch):
    simulate(with_encoder(folder), data=table).model.save(tmp_path / "model")
    model = surlon.load_model(tmp_path / "model")
    before = model.predict(table)
    shutil.copytree(folder, tmp_path / "moved")
    tiny_encoder(folder, seed=1)
    with pytest.raises(UserError, match="not the study's encoder"):
        model.predict(table)
    monkeypatch.setenv("SURLON_ENCODER", str(tmp_path / "moved"))
    monkeypatch.setattr("surlon.data.scans.encoder.Encoder.features", lambda *_: pytest.fail("computed twice"))
    assert model.predict(table).equals(before)


def test_slices_of_volumes(folder, tmp_path):
    volume = np.random.default_rng(0).random((12, 14, 12), np.float32)
    np.save(tmp_path / "plain.npy", 900 * volume)
    save_volume(tmp_path / "placed.nii", volume)
    scans = {"method": "intensity", "slices": [0.3, 0.7], "template": "none", "align": False}
    visits = pd.DataFrame({"id": [1, 2], "picture": [str(tmp_path / name) for name in ("plain.npy", "placed.nii")]})
    found, other = (
        surlon.read_records(with_encoder(folder, scans | each), visits, outcomes=False).descriptors
        for each in ({}, {"slices": [0.3, 0.5]})
    )
    assert found.shape == (2, 16) and (np.abs(found - other).max(axis=1) > 1e-3).all()


def test_a_private_study(folder, table):
    study = with_encoder(folder, privacy={"epsilon": 50, "expected_patients": 60}, evaluation={"test_fraction": 0})
    assert agreement(simulate(study, data=table).model, table) > 0.8


def test_sites_use_their_own_copies_and_stop_when_one_changes(folder, table, tmp_path):
    tables = {name: tmp_path / f"{name}.csv" for name in "abc"}
    for at, path in enumerate(tables.values()):
        table[at::3].to_csv(path, index=False)
    folders, study = LoopbackFederation(tmp_path, tables), with_encoder(folder, evaluation={"test_fraction": 0})
    for name, site in folders.sites.items():
        own = study.with_settings(scans={"encoder": shutil.copytree(folder, tmp_path / name)})
        assert approve(site.path, own, lambda _: True, trust_coordinator=True) == study_hash(study)
    pooled = simulate(study, data=table).model

    def run(number):
        roster = roster_hash(folders.server.federation().sites)
        terms = Terms(study=study_hash(study), roster=roster, run=f"{number:032}")
        hospitals = [Hospital(site, SiteMetrics()) for site in folders.sites.values()]
        grid = InProcessGrid(client_app(lambda context: Gate(hospitals[partition_of(context)])), 3)
        try:
            return coordinate(study, terms, grid, grid.server_context(), lambda *both: run_study(study, *both, None))
        finally:
            for hospital in hospitals:
                hospital.shut_down()

    np.testing.assert_allclose(
        run(1).model.predict(table)["risk_score"], pooled.predict(table)["risk_score"], atol=0.02
    )
    delivered = surlon.load_model(folders.sites["b"].result_folder(study_hash(study), f"{1:032}") / "model")
    assert delivered.study.scans.encoder == str(tmp_path / "b")
    tiny_encoder(tmp_path / "b", seed=1)
    with pytest.raises(UserError, match=r"Site b .*changed since approval"):
        run(2)
