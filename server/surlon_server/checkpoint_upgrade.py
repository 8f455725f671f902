"""A checkpoint of format 1 in today's form. Only steps whose method has changed are dropped, and so repeated."""

import json
import math
import re
from sqlite3 import Connection
from typing import Any

EARLIER = "before the upgrade, "
"""Before the key of a network that has to train again. It starts from these weights, if its inputs are the same."""

_OF_AN_EXACT_MODEL = re.compile(r"(Model|Fold \d+|Final model): (.*)")


def upgrade_version_1(database: Connection) -> None:
    database.execute("PRAGMA secure_delete = ON")  # What is dropped holds the mean scan.
    database.execute("ALTER TABLE steps DROP COLUMN asked")
    steps = database.execute("SELECT key, description FROM steps").fetchall()
    # A model's networks all take one key, so the best on validation patients comes last.
    for key, description in sorted(steps, key=lambda step: -_least_loss(step[1])):
        exact = _OF_AN_EXACT_MODEL.fullmatch(key)
        # An exact model changed from its normalisation on. For 'validation', see `ValidationTask.continues`.
        if key == "validation" or (exact and not exact[2].startswith("network")):
            database.execute("DELETE FROM steps WHERE key = ?", (key,))
        elif description is not None:
            renamed = f"{EARLIER}{exact[1]}: network" if exact else key.replace("score tables", "evaluation")
            state = json.dumps(_state(key, json.loads(description)))
            database.execute(
                "UPDATE OR REPLACE steps SET key = ?, description = ? WHERE key = ?", (renamed, state, key)
            )


def _least_loss(description: str | None) -> float:
    return min(json.loads(description or "{}").get("validation_loss", {}).values(), default=math.inf)


def _state(key: str, state: dict[str, Any]) -> dict[str, Any]:
    if key.endswith("score tables"):
        return {"evaluation": state, "sites": {}}
    if "training_loss" in state:
        return state | {"steps": len(state["training_loss"])}
    if "answers" in state:
        return {"optimiser": state["optimiser"], "mean": state["mean"], "steps": state["answers"]}
    return state
