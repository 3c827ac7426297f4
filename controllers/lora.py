"""How a request names its adapter, and what an engine knows of one."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError

if TYPE_CHECKING:
    from megaroll.models.lora.slots import AdapterWeights


@dataclass(frozen=True)
class LoRARequest:
    """The adapter in the folder `path`. Within an engine, an `id` stands for one adapter until it is removed."""

    name: str
    id: int
    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InvalidInputError(f"An adapter's name must be a string that is not empty, not {self.name!r:.60}.")
        object.__setattr__(self, "id", checks.integer(f"The id of adapter {self.name!r:.60}", self.id, 1))
        path = os.fspath(self.path) if isinstance(self.path, os.PathLike) else self.path
        if not isinstance(path, str) or not path or "\0" in path:
            raise InvalidInputError(f"The path of adapter {self.name!r:.60} must name a folder, not {path!r:.60}.")
        object.__setattr__(self, "path", path)


@dataclass(eq=False, kw_only=True)
class Adapter:
    """An adapter that has passed its checks. Running requests can still use it after `remove_lora`."""

    request: LoRARequest
    folder: str
    digest: bytes
    num_added_tokens: int
    changes_tables: bool  # whether it changes the embeddings or the output layer
    fetch: Callable[["Adapter"], "AdapterWeights"]  # from the host's cache, or else from its files
    cached: "AdapterWeights | None" = None
    slot: int | None = None
    active: "AdapterWeights | None" = None  # while it has a slot
