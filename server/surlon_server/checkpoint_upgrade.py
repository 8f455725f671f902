"""A checkpoint of format 1 in today's form. Only steps whose method has changed are dropped, and so repeated."""

import json
from sqlite3 import Connection
from typing import Any

from surlon.models.files import from_version_1

EARLIER = "before the upgrade, "
"""Before the key of a network that has to train again. It starts from these weights."""

_UNUSED_NUMBERS = 2**20


def upgrade_version_1(database: Connection) -> None:
    rows = database.execute("SELECT key, description FROM steps WHERE description IS NOT NULL").fetchall()
    states = {key: _state(key, from_version_1(json.loads(description))) for key, description in rows}
    for key, state in states.items():
        renamed = key.replace("score tables", "evaluation")
        database.execute("UPDATE steps SET key = ?, description = ? WHERE key = ?", (renamed, json.dumps(state), key))
    # Sites may hold answers to the unfinished step's questions, in the old encoding. A number is never used for two.
    query = "INSERT INTO steps (key, asked) SELECT 'upgrade', coalesce(max(asked), 0) + ? FROM steps"
    database.execute(query, (_UNUSED_NUMBERS,))
    # Its record no longer says which model it tested: see `ValidationTask.continues`.
    database.execute("DELETE FROM steps WHERE key = 'validation'")
    for model in (key.removesuffix("scaling") for key, state in states.items() if state.get("screened")):
        if model + "relevance" in states or model + "progression" in states:
            _validate_again(database, model)


def _state(key: str, state: dict[str, Any]) -> dict[str, Any]:
    if key.endswith(": scaling"):
        return state | {"screened": "pattern" in state["scaling"]["groups"].get("patches", {})}
    if key.endswith("score tables"):
        return {"evaluation": state, "sites": {}}
    if "training_loss" in state:
        return state | {"steps": len(state["training_loss"])}
    if "answers" in state:
        return {"optimiser": state["optimiser"], "mean": state["mean"], "steps": state["answers"]}
    return {"optimiser": state, "steps": state["steps"]} if "square" in state else state


def _validate_again(database: Connection, model: str) -> None:
    """Format 1 screened the scans before it split the inner folds, which flattered all that was chosen on them."""
    for (key,) in database.execute("SELECT key FROM steps").fetchall():
        step = key.removeprefix(model)
        if step.startswith("network"):
            database.execute("UPDATE steps SET key = ? WHERE key = ?", (EARLIER + key, key))
        elif step != key and not step.startswith(("counts", "scaling")):
            database.execute("DELETE FROM steps WHERE key = ?", (key,))
