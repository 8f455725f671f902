"""Flower contacts its makers' servers unless it is told not to before it is imported."""

import os

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def keep_flower_offline() -> None:
    os.environ.update(SWITCHES)
