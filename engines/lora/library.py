"""The adapters that an engine knows by id, of which the most recently used stay in host memory."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cachetools import LRUCache

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.base.options import EngineOptions
from megaroll.checkpoints.adapters import check_tables, read_adapter
from megaroll.checkpoints.tokenizers import TokenizerSource, holds_tokenizer
from megaroll.controllers.lora import Adapter, LoRARequest
from megaroll.controllers.text import TextGenerationController
from megaroll.models.lora.slots import EMBEDDING, HEAD, AdapterWeights

# It names no method, since the caller may be a client of the server.
_REMEDY = "restore the files, or unload the adapter and load it again"


class _HostCache(LRUCache[int, Adapter]):
    """The adapters whose weights are in host memory, by id. Evicting an adapter frees its weights."""

    def popitem(self) -> tuple[int, Adapter]:
        lora_id, adapter = super().popitem()
        adapter.cached = None
        return lora_id, adapter


class AdapterLibrary:
    """Safe to use from several threads. Files are read outside its lock, so that a load holds up no step."""

    def __init__(self, controller: TextGenerationController, options: EngineOptions) -> None:
        self._controller = controller
        self._options = options
        self._capacity = options.max_cached_loras or 2 * options.max_loras
        self._lock = threading.Lock()
        self._known: dict[int, Adapter] = {}
        self._cached = _HostCache(self._capacity)
        # On a replica of several ranks, new adapters wait here for `agree_on_pending`, each with this rank's objection.
        self._pending: dict[int, tuple[Adapter, AdapterWeights | None, str | None]] = {}
        self._controllers = functools.lru_cache(self._capacity)(functools.partial(_with_added_tokens, controller))

    def use(self, request: LoRARequest) -> Adapter:
        """The adapter for a new request, loaded if this is its first."""
        if (adapter := self._find(request)) is None:
            alone = len(self._controller.model.ranks.replica) == 1
            return self.keep(*self.read(request)) if alone else self._add_pending(request)
        with self._lock:
            self._cached.get(request.id)  # marks it as recently used
        return adapter

    def agree_on_pending(self) -> dict[int, str]:
        """Keep the pending adapters that no rank refuses. Returns the reasons for refusing the others, by id.

        All ranks of the replica must call, after making the same calls of `use`.
        """
        pending = self._pending
        ranks = self._controller.model.ranks
        if not pending:
            return {}
        self._pending = {}
        reports = ranks.exchange(ranks.replica, {id: fault for id, (_, _, fault) in pending.items() if fault})
        faults = {id: fault for report in reversed(reports) for id, fault in report.items()}
        for id, (adapter, weights, _) in pending.items():
            if id not in faults:
                self.keep(adapter, weights)
        return faults

    def drop_pending(self) -> None:
        self._pending = {}

    def read(self, request: LoRARequest) -> tuple[Adapter, AdapterWeights]:
        """Check and read an adapter, changing nothing here. It may raise on some ranks only."""
        if (adapter := self._find(request)) is not None:
            return adapter, adapter.cached or self._read_again(adapter)
        adapter, weights = self._read_new(request)
        self._check_tables(adapter)
        return adapter, weights

    def keep(self, adapter: Adapter, weights: AdapterWeights | None) -> Adapter:
        with self._lock:
            known = self._known.setdefault(adapter.request.id, adapter)  # another thread may have been quicker
            _check_same(known, adapter.request)
            if weights is not None and known.digest == weights.digest:
                self._cache(known, weights)
        return known

    def remove(self, lora_id: int) -> bool:
        with self._lock:
            self._cached.pop(checks.integer("An adapter's id", lora_id, 1), None)
            return self._known.pop(lora_id, None) is not None

    def cached_ids(self) -> set[int]:
        with self._lock:
            return set(self._cached)

    def clear(self) -> None:
        with self._lock:
            for adapter in self._known.values():
                adapter.cached = None
            self._known.clear()
            self._cached.clear()

    def controller_for(self, adapter: Adapter | None) -> TextGenerationController:
        """A controller whose tokenizer knows the adapter's added tokens."""
        if adapter is None or not adapter.num_added_tokens:
            return self._controller
        with _naming(adapter.request):
            return self._controllers(adapter.folder, adapter.digest, adapter.num_added_tokens)

    def _find(self, request: LoRARequest) -> Adapter | None:
        if not isinstance(request, LoRARequest):
            raise InvalidInputError(f"An adapter is given as LoRARequest(name, id, path), not {request!r:.60}.")
        if (adapter := self._known.get(request.id)) is not None:
            _check_same(adapter, request)
        return adapter

    def _add_pending(self, request: LoRARequest) -> Adapter:
        if request.id not in self._pending:
            (adapter, weights) = self._read_new(request)
            fault = None
            try:
                self._check_tables(adapter)
            except InvalidInputError as error:
                fault = str(error)
            self._pending[request.id] = adapter, weights if len(self._pending) < self._capacity else None, fault
        adapter = self._pending[request.id][0]
        _check_same(adapter, request)
        return adapter

    def _read_new(self, request: LoRARequest) -> tuple[Adapter, AdapterWeights]:
        folder = _folder_of(request)
        weights = self._read(request, folder)
        adapter = Adapter(
            request=request,
            folder=folder,
            digest=weights.digest,
            num_added_tokens=weights.num_added_tokens,
            changes_tables=bool(weights.factors.keys() & {EMBEDDING, HEAD} or weights.num_added_tokens),
            fetch=self._fetch,
        )
        self.controller_for(adapter)
        return adapter, weights

    def _check_tables(self, adapter: Adapter) -> None:
        """Only on first use: an adapter that has passed must not fail later because the weights were updated."""
        with _naming(adapter.request):
            check_tables(Path(adapter.folder), self._controller.model)

    def _fetch(self, adapter: Adapter) -> AdapterWeights:
        weights = adapter.cached or self._read_again(adapter)
        with self._lock:
            if self._known.get(adapter.request.id) is adapter:
                self._cache(adapter, weights)
        return weights

    def _cache(self, adapter: Adapter, weights: AdapterWeights) -> None:
        # Only a replica's leader needs the weights: it sends them with the step that first uses them.
        adapter.cached = weights if self._controller.model.ranks.is_leader else None
        self._cached[adapter.request.id] = adapter

    def _read_again(self, adapter: Adapter) -> AdapterWeights:
        request = adapter.request
        with _naming(request):
            _check_still_there(adapter.folder)
        if (weights := self._read(request, adapter.folder)).digest != adapter.digest:
            raise InvalidInputError(
                f"Adapter {request.name!r}: its files in {adapter.folder} have changed since it was loaded, and it has "
                f"left the cache in memory; {_REMEDY}."
            )
        return weights

    def _read(self, request: LoRARequest, folder: str) -> AdapterWeights:
        architecture = self._controller.model.architecture
        options = self._options
        with _naming(request):
            return read_adapter(Path(folder), architecture, options.max_lora_rank, options.max_lora_extra_vocab)


@contextmanager
def _naming(request: LoRARequest) -> Iterator[None]:
    """Raise any error as an InvalidInputError that names the adapter, which fails one request and not the call."""
    try:
        yield
    except (MegarollError, OSError) as error:
        raise InvalidInputError(f"Adapter {request.name!r}: {error}") from error


def _folder_of(request: LoRARequest) -> str:
    return os.path.abspath(os.path.expanduser(request.path))


def _check_still_there(folder: str) -> None:
    if not os.path.isdir(folder):
        raise InvalidInputError(
            f"its folder {folder} has been deleted or moved since it was loaded, and it has left the cache in memory; "
            f"{_REMEDY}."
        )


def _check_same(known: Adapter, request: LoRARequest) -> None:
    if request != known.request and (request.name, _folder_of(request)) != (known.request.name, known.folder):
        raise InvalidInputError(
            f"Adapter {request.name!r}: id {request.id} belongs to {known.request.name!r} at {known.folder}; "
            f"use another id, or call remove_lora({request.id})."
        )


def _with_added_tokens(base: TextGenerationController, folder: str, _: bytes, count: int) -> TextGenerationController:
    _check_still_there(folder)  # or the base model's tokenizer would silently stand in
    tokenizer = TokenizerSource().at(Path(folder)).load() if holds_tokenizer(Path(folder)) else base.tokenizer
    return base.with_vocabulary(tokenizer, base.vocab_size + count)
