import numpy as np
import pytest

from surlon.privacy import noise


@pytest.fixture(autouse=True)
def _repeatable_noise(request, monkeypatch):
    """With the system's own randomness, every statistical test here would fail now and then."""
    if not request.node.get_closest_marker("system_noise"):
        generator = np.random.default_rng(0)
        monkeypatch.setattr(noise, "_secure_generator", lambda: generator)
