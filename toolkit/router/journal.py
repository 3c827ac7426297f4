"""The control calls whose effects last, kept so that a worker which missed them can be brought up to date."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qs

Slot = tuple[str, str]  # what a call sets: a kind, and an adapter's name
WEIGHTS: Slot = ("weights", "")

# By route: the kind of state, and whether the call puts it back to how a worker starts.
_EFFECTS = {
    "/update_weights_from_disk": ("weights", False),
    "/v1/load_lora_adapter": ("adapter", False),
    "/v1/unload_lora_adapter": ("adapter", True),
    "/sleep": ("sleep", False),
    "/wake_up": ("sleep", True),
    "/release_memory_occupation": ("sleep", False),
    "/resume_memory_occupation": ("sleep", True),
    "/pause": ("pause", False),
    "/pause_generation": ("pause", False),
    "/resume": ("pause", True),
    "/continue_generation": ("pause", True),
}


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    query: str = ""
    body: bytes = b""


@dataclass(frozen=True, eq=False)  # a repeated call is another change, since its files may have been rewritten
class Change:
    call: Call
    slot: Slot
    is_undo: bool


# The last change that a worker took in each slot, or None where it may or may not have one.
Applied = dict[Slot, Change | None]


def change_of(call: Call, fields: Mapping[str, Any]) -> Change | None:
    if call.path not in _EFFECTS:
        return None
    kind, is_undo = _EFFECTS[call.path]
    tags = parse_qs(call.query).get("tags") or fields.get("tags")
    if kind == "sleep" and isinstance(tags, list) and tags and "kv_cache" not in tags:
        return None  # a worker sleeps for as long as its KV cache is released
    return Change(call, (kind, str(fields.get("lora_name")) if kind == "adapter" else ""), is_undo)


def with_version(change: Change, fields: Mapping[str, Any], version: Any) -> Change:
    """Add the weight version to an update, since a worker that joins late would otherwise count its own."""
    if change.slot != WEIGHTS or version is None or fields.get("weight_version") not in (None, ""):
        return change
    body = json.dumps({**fields, "weight_version": version}).encode()
    return replace(change, call=replace(change.call, body=body))


def note(applied: Applied, change: Change) -> None:
    applied.pop(change.slot, None)  # the order is that of the latest changes
    if not change.is_undo:
        applied[change.slot] = change


def missing(journal: Applied, applied: Applied) -> list[Change]:
    """The changes, in order, that take a worker from `applied` to `journal`."""
    due = [change for slot, change in journal.items() if change and applied.get(slot) is not change]
    left_over = [slot for slot in applied if slot not in journal]
    # An adapter is unloaded before it is loaded, because a worker refuses a name that it has.
    unloads = [slot for slot in (*left_over, *(change.slot for change in due)) if slot[0] == "adapter"]
    wakes = [slot for slot in (("sleep", ""), ("pause", "")) if slot in left_over]
    return [*_undoing(unloads), *due, *_undoing(wakes)]


def _undoing(slots: list[Slot]) -> list[Change]:
    """The calls that undo each slot. A worker may have vLLM's routes or SGLang's, so both are tried."""
    return [
        Change(Call("POST", path, body=json.dumps({"lora_name": name} if name else {}).encode()), (kind, name), True)
        for kind, name in slots
        for path, effect in _EFFECTS.items()
        if effect == (kind, True)
    ]
