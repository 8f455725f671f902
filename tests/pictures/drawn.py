"""Small made-up pictures, and a tiny encoder with random weights."""

import json

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

import surlon


def study_of(scans=None, **tables):
    data = {"patient": "id", "time": "time", "event": "event", "time_unit": "months", "image": "picture"}
    usual = {"model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [12]}, "simulation": {"sites": 1}}
    return surlon.load_study(usual | tables | {"data": data | tables.get("data", {}), "scans": scans or {}})


def grainy(seed=0, shape=(24, 24), grain=1.0):
    """(rows, columns, 3) in 8 bits, with the same mean and spread at every size of grain."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(*shape, 3)), grain, axes=(0, 1))
    return (128 + 30 * (noise - noise.mean()) / noise.std()).clip(0, 255).astype(np.uint8)


def saved(path, values, **options):
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(path, **options)
    return str(path)


def cohort(folder, patients, draw=lambda seed, risk: grainy(seed, grain=1 + 0.25 * risk)):
    """The table, with each patient's `risk`."""
    rng = np.random.default_rng(0)
    risk = rng.uniform(-2, 2, patients)
    onset = rng.exponential(12 * np.exp(-1.5 * risk))
    paths = [saved(folder / f"{at}.png", draw(at, each)) for at, each in enumerate(risk)]
    ids = [f"p{at:03}" for at in range(patients)]
    return pd.DataFrame({"id": ids, "time": onset.clip(max=36), "event": onset < 36, "picture": paths, "risk": risk})


def agreement(model, table):
    return np.corrcoef(model.predict(table)["risk_score"], table["risk"])[0, 1]


def tiny_encoder(folder, seed=0):
    import torch
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = ViTModel(ViTConfig(image_size=24, patch_size=8, **sizes), add_pooling_layer=False).eval()
    model.save_pretrained(folder)
    preprocessing = {"size": 24, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.1, 0.2, 0.3]}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model
