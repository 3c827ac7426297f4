"""Turning a prompt into the prefix tree's keys, with tokens from the best source that is available."""

import asyncio
import contextlib
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megaroll.router.fleet import Fleet
from megaroll.router.journal import Call
from megaroll.router.options import RouterOptions
from megaroll.router.policy import Demand, block_keys
from megaroll.router.prompts import Chat, Prompt
from megaroll.router.recent import Recent
from megaroll.router.worker import LOST
from megaroll.web.bodies import to_json

MAX_REMEMBERED_PROMPTS = 1024
_MAX_TOKENIZED_BYTES = 1 << 19
_TOKENIZE_SECONDS = 2.0
_BYTES_PER_TOKEN = 4

_Keys = tuple[Sequence[int], int]  # the block keys, and the number of tokens


class DemandReader:
    def __init__(self, options: RouterOptions, fleet: Fleet, tokenizer: Any) -> None:
        self._options = options
        self._fleet = fleet
        self._tokenizer = tokenizer
        self._thread = ThreadPoolExecutor(1)
        self._tokenized: Recent[_Keys] = Recent(MAX_REMEMBERED_PROMPTS)  # a group's samples often come one by one

    async def read(self, prompt: Prompt) -> tuple[Demand, str]:
        """The demand, and where its tokens came from."""
        source, (keys, num_tokens) = await self._keys(prompt)
        return Demand(keys, num_tokens * prompt.num_prompts, prompt.num_sequences), source

    async def _keys(self, prompt: Prompt) -> tuple[str, _Keys]:
        if isinstance(prompt.value, list):
            return "request", self._hashed(prompt.value, prompt.scope) or ((), 0)
        text = prompt.characters
        if self._options.policy == "cache-aware" and 0 < len(text) <= _MAX_TOKENIZED_BYTES:
            if found := self._tokenized.get(prompt.scope + text):
                return "remembered", found
            for source, tokenize in (("tokenizer", self._tokenize_here), ("worker", self._tokenize_on_a_worker)):
                if found := self._hashed(await tokenize(prompt.value), prompt.scope):
                    self._tokenized.put(prompt.scope + text, found)
                    return source, found
        packed = memoryview(text)[: len(text) - len(text) % _BYTES_PER_TOKEN].cast("i")
        return "characters", self._hashed(packed, b"characters" + prompt.scope) or ((), 0)

    def _hashed(self, tokens: Any, scope: bytes) -> _Keys | None:
        if isinstance(tokens, list | memoryview) and len(tokens) and isinstance(tokens[0], int):
            with contextlib.suppress(struct.error):  # not token ids
                return block_keys(tokens, self._options.block_size, scope), len(tokens)
        return None

    async def _tokenize_here(self, value: str | Chat) -> Any:
        if self._tokenizer is not None:
            with contextlib.suppress(Exception):  # a chat template can raise anything
                job = asyncio.get_running_loop().run_in_executor(self._thread, self._encode, value)
                return await asyncio.wait_for(job, _TOKENIZE_SECONDS)
        return None

    def _encode(self, value: str | Chat) -> Any:
        if isinstance(value, str):
            return self._tokenizer.encode(value, verbose=False)
        text = self._tokenizer.apply_chat_template(value.messages, tools=value.tools or None, tokenize=False)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    async def _tokenize_on_a_worker(self, value: str | Chat) -> Any:
        workers = [worker for worker in self._fleet.ready() if worker.can_tokenize]
        if not workers:
            return None
        fields: dict[str, Any] = {"prompt": value}
        if isinstance(value, Chat):
            # Without the generation prompt, which some templates write differently once it is a past turn.
            fields = {"messages": value.messages, "add_generation_prompt": False}
            fields |= {"tools": value.tools} if value.tools else {}
        worker = min(workers, key=lambda each: each.total)
        try:
            reply = await worker.ask(Call("POST", "/tokenize", body=to_json(fields)), _TOKENIZE_SECONDS)
        except LOST:
            worker.can_tokenize = None
            return None
        return reply.fields().get("tokens")
