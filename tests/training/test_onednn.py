"""The path for oneDNN's products, against torch's own layers. It is forced on, so every processor tests it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from surlon.features.example import example_batch
from surlon.models.networks import onednn
from surlon.models.predictor import build_network
from training import small


def precision():
    return torch.backends.mkldnn.matmul.fp32_precision


@pytest.fixture
def forced(monkeypatch):
    if not onednn.is_faster():
        monkeypatch.setattr(onednn, "_PRECISION", "ieee")
    monkeypatch.setattr(onednn, "is_faster", lambda: True)
    monkeypatch.setattr(onednn, "_SCORES_FOR_A_THREAD", 500)


@pytest.mark.parametrize("spread", [1, 30])
def test_attention_in_blocks_is_torchs(spread, monkeypatch):
    monkeypatch.setattr(onednn, "_SCORES_FOR_A_THREAD", 100)
    *heads, derivative = (spread * torch.randn(4, 5, 7, 3, 4, dtype=torch.float64)).requires_grad_().transpose(2, 3)
    outputs = onednn._Attention.apply(*heads), scaled_dot_product_attention(*heads)
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, heads, derivative)) for each in outputs))


@pytest.mark.parametrize("fewest_tokens", [1, 256])
@pytest.mark.parametrize("statistics", [False, True])
def test_scores_and_gradients_keep_their_precision(forced, statistics, fewest_tokens, monkeypatch):
    study = small.scan_study(model={"vision_layers": 3, "width": 32, "patch_statistics": statistics})
    network, batch, before, switches = build_network(study), example_batch(study), precision(), []
    network.load_vector(network.vector() + np.random.default_rng(0).normal(0, 0.1, len(network.vector())))
    original = onednn._switched_on
    monkeypatch.setattr(onednn, "_switched_on", lambda: switches.append(1) or original())
    monkeypatch.setattr(onednn, "_FEWEST_TOKENS", fewest_tokens)

    def both_passes():
        scores = network.run(batch, 1)
        return scores, *torch.autograd.grad(scores.sum(), list(network.parameters()))

    expected = both_passes()
    assert not switches, "small products stay with MKL"
    monkeypatch.setattr(onednn, "_LEAST_PRODUCT", 0)
    torch.testing.assert_close(both_passes(), expected, rtol=1e-4, atol=2e-5)
    with torch.no_grad():
        torch.testing.assert_close(network.run(batch, 1), expected[0])
    assert switches and precision() == before


@pytest.mark.parametrize(("products", "used"), [(torch.float64, True), (torch.bfloat16, False)])
def test_a_processor_that_would_round_is_not_used(products, used, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(onednn, "Path", lambda _: SimpleNamespace(read_text=lambda: "AuthenticAMD"))
    monkeypatch.setattr(
        torch.Tensor, "__matmul__", lambda left, right: left.to(products).mm(right.to(products)).float()
    )
    assert onednn.is_faster.__wrapped__() is used
