"""What the routes work with: the dispatcher, the operator's settings, and the models by their names."""

import asyncio
import itertools
import os
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import Request

from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.speech.params import VoiceReference
from megaroll.controllers.text import TextGenerationController
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.server.dispatcher import Dispatcher
from megaroll.server.spelling import Speller
from megaroll.server.weight_updates import WeightUpdates
from megaroll.web.bodies import HttpError
from megaroll.web.hosts import AllowedHosts

# What clients and routers send for no model in particular: Megatron RL, SGLang and sglang-router.
_ANY_MODEL = ("", "default", "unknown")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    api_key: str | None
    enable_control: bool
    max_body_bytes: int
    drain_seconds: float
    max_queue: int
    logprobs_mode: str | None
    max_lora_rank: int
    separate_reasoning: bool = False
    trainer_hosts: AllowedHosts
    transfer_seconds: float
    update_in_place: bool
    loras: dict[str, str] = field(default_factory=dict)  # folders, by name
    control_roots: list[Path] = field(default_factory=list)  # with no symbolic links in them
    image_hosts: list[str] = field(default_factory=list)
    voices: dict[str, VoiceReference] = field(default_factory=dict)


class Model(NamedTuple):
    """The base model, or that with an adapter, which may add tokens."""

    name: str
    lora: LoRARequest | None
    controller: TextGenerationController
    speller: Speller
    digest: str = ""  # of the adapter's weights
    load_time: float = 0.0  # of the control call that loaded the adapter, if one did

    def text_of(self, tokens: list[int]) -> str:
        """With the special tokens. It is empty without a tokenizer."""
        return "" if self.controller.tokenizer is None else self.controller.detokenize(tokens, False)


class Service:
    def __init__(
        self,
        engine: TextEngine,
        dispatcher: Dispatcher,
        settings: Settings,
        loras: list[LoRARequest],
        voices: dict[str, VoiceReference],
    ) -> None:
        self.engine = engine
        self.dispatcher = dispatcher
        self.settings = settings
        self.voices = voices
        self.started = int(time.time())
        self.instance = secrets.token_hex(8)  # by which a router notices a restart
        self.weights_load_time = 0.0  # of the last update
        controller = engine.text_generation_controller
        architecture = controller.model.architecture
        self.updates = WeightUpdates(
            dispatcher, architecture, settings.transfer_seconds, settings.update_in_place, self.note_new_weights
        )
        self.cache_is_released = False  # by name, so that waking the weights alone leaves it so
        self.base = Model(settings.model_name, None, controller, Speller(controller.tokenizer))
        self.models = {self.base.name: self.base} | {lora.name: self._adapted(lora) for lora in loras}
        self._lora_ids = itertools.count(len(loras) + 1)
        self._changing_models = asyncio.Lock()

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    def model(self, name: Any) -> Model:
        if name is None or (name in _ANY_MODEL and name not in self.models):
            return self.base
        return self.named_model(name)

    def named_model(self, name: Any) -> Model:
        if not isinstance(name, str) or name not in self.models:
            some = ", ".join(map(repr, itertools.islice(self.models, 5)))
            raise HttpError(404, f"There is no model {name!r:.200}; use one of GET /v1/models, such as {some}.")
        return self.models[name]

    def note_new_weights(self) -> None:
        self.weights_load_time = time.time()

    async def load_lora(self, name: str, path: str, replace: bool) -> None:
        folder = await self.allowed_folder(path)
        async with self._changing_models:
            old = self.models.get(name)
            if old is self.base or (old is not None and not replace):
                raise HttpError(400, f"The name {name!r:.200} is taken; use another, or load_inplace for an adapter.")
            lora = LoRARequest(name, next(self._lora_ids), folder)
            await self.dispatcher.command("add_lora", request=lora)
            self.models[name] = await asyncio.to_thread(self._adapted, lora, time.time())
        if old is not None:
            await self._remove(old)

    async def unload_lora(self, name: str) -> None:
        if self.named_model(name) is self.base:
            raise HttpError(400, f"{name!r} is the base model; name an adapter.")
        await self._remove(self.models.pop(name))

    async def allowed_folder(self, path: str) -> str:
        """The folder's real path, if it and all that it links to lie under the operator's roots."""
        return await asyncio.to_thread(_allowed_folder, path, self.settings.control_roots)

    async def _remove(self, model: Model) -> None:
        assert model.lora is not None
        await self.dispatcher.prepared()
        await self.dispatcher.command("remove_lora", id=model.lora.id)

    def _adapted(self, lora: LoRARequest, load_time: float = 0.0) -> Model:
        library = EngineCore.of(self.engine).intake.adapters
        adapter = library.use(lora)
        controller = library.controller_for(adapter)
        speller = self.base.speller if controller is self.base.controller else Speller(controller.tokenizer)
        return Model(lora.name, lora, controller, speller, adapter.digest.hex(), load_time)


def _allowed_folder(path: str, roots: list[Path]) -> str:
    def resolved(name: str) -> str:
        real = None if "\0" in name or len(name) > 4096 else Path(os.path.realpath(name))
        if real is None or not any(real.is_relative_to(root) for root in roots):
            raise HttpError(403, f"{name!r:.200} leads outside the folders of --control-root; move it, or add one.")
        return str(real)

    folder = resolved(path)
    if not os.path.isdir(folder):
        raise HttpError(400, f"{path!r:.200} is not a folder; check the path.")
    seen = {folder}
    unseen = [folder]
    while unseen:
        for parent, folders, files in os.walk(unseen.pop()):
            links = filter(os.path.islink, (os.path.join(parent, name) for name in folders + files))
            targets = set(map(resolved, links)) - seen
            seen |= targets
            unseen += targets
    return folder
