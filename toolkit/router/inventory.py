"""What each worker says that it serves, and which workers disagree with the others. Nothing here waits."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from megaroll.router.journal import WEIGHTS, Slot


class Model(NamedTuple):
    names: frozenset[str] = frozenset()  # empty if the worker lists none
    shape: str | None = None

    def differs_from(self, other: "Model") -> bool:
        """Only what both workers report counts. One name in common is enough, since a server may list aliases."""
        if self.names and other.names and self.names.isdisjoint(other.names):
            return True
        return bool(self.shape and other.shape and self.shape != other.shape)

    def __str__(self) -> str:
        return f"{', '.join(sorted(self.names)):.200}" + (f" ({self.shape:.200})" if self.shape else "")


class Version(NamedTuple):
    label: str  # the weight version, or an adapter's digest
    load_time: float  # of the control call that loaded it, by the worker's clock; 0 if the worker started with it


@dataclass
class Inventory:
    """A worker that is not megaroll's gives at most the names of its model and adapters."""

    model: Model = field(default_factory=Model)
    adapters: frozenset[str] = frozenset()
    versions: dict[Slot, Version] = field(default_factory=dict)
    instance: str | None = None  # differs for each start of the server

    def describe(self) -> dict[str, Any]:
        weights = self.versions.get(WEIGHTS)
        return {
            "models": sorted(self.model.names),
            "weight_version": None if weights is None else weights.label,
            "adapters": sorted(self.adapters),
        }


def is_megaroll(listing: Mapping[str, Any]) -> bool:
    return any(entry.get("owned_by") == "megaroll" for entry in _entries(listing))


def card_of(listing: Mapping[str, Any], name: str) -> dict[str, Any] | None:
    return next((entry for entry in _entries(listing) if entry["id"] == name), None)


def read(listing: Mapping[str, Any], server_info: Mapping[str, Any] = MappingProxyType({})) -> Inventory:
    """From the answers of /v1/models and /server_info. As in vLLM, an adapter is a model with a `parent`."""
    entries = _entries(listing)
    names = frozenset(entry["id"] for entry in entries if not entry.get("parent"))
    adapters = frozenset(entry["id"] for entry in entries if entry.get("parent"))
    versions = {}
    if (label := server_info.get("weight_version")) is not None:
        versions[WEIGHTS] = Version(str(label), server_info.get("weights_load_time", 0.0))
    for name, adapter in server_info.get("adapters", {}).items():
        versions["adapter", name] = Version(adapter["digest"], adapter["load_time"])
    return Inventory(Model(names, server_info.get("model_shape")), adapters, versions, server_info.get("instance"))


def commonest_model(models: Iterable[Model], current: Model) -> Model:
    """The model of the most workers. A tie goes to the current one, and then to that of the earliest worker."""
    counts = Counter(model for model in models if model.names)

    def support(model: Model) -> tuple[int, bool, bool]:
        num_workers = sum(count for other, count in counts.items() if not model.differs_from(other))
        return num_workers, not model.differs_from(current), model.shape is not None

    return max(counts, key=support, default=Model())


def newest(slot: Slot, versions: list[Version]) -> str:
    """The highest weight version if all are numbers. Otherwise the label that was loaded last, or the commonest."""
    counts = Counter(version.label for version in versions)
    if slot == WEIGHTS and all(label.isdecimal() for label in counts):
        return max(counts, key=int)
    return max(versions, key=lambda version: (version.load_time, counts[version.label])).label


def _entries(listing: Mapping[str, Any]) -> list[dict[str, Any]]:
    entries = listing.get("data")
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("id"), str)]
