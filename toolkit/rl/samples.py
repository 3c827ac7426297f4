"""What a rollout returns."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.controllers.image_prompts import named_in
from megaroll.controllers.params import SamplingParams

if TYPE_CHECKING:
    from megaroll.rl.environments import EnvironmentCalls

VERSION = 3  # of a pickled Rollouts; 2 added `Sample.waiting_after`, and 3 `Sample.environment_images`


@dataclass(kw_only=True)
class Sample:
    """One trajectory. The lists after `prompt_tokens` have an entry for each token that follows the prompt."""

    prompt: Any  # as it was given
    prompt_index: int  # in the call that started it
    sample_index: int
    sampling_params: SamplingParams  # with the seed of its group
    prompt_tokens: list[int]
    tokens: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)  # False for the environment's tokens
    log_probs: list[float] = field(default_factory=list)  # 0 for the environment's
    weight_versions: list[int] = field(default_factory=list)  # -1 for the environment's
    routed_experts: list[list[list[int]]] | None = None
    turns: list[str] = field(default_factory=list)  # the text of each finished turn of the model
    num_cached_tokens: int = 0  # over all turns
    finish_reason: str | None = None  # None while unfinished
    error: str | None = None
    environment_images: tuple[Any, ...] = ()  # those of its replies, as the bytes of files
    turn_start: int = 0  # where the model's latest turn starts in `tokens`
    waiting_after: str | None = None  # while the environment's reply is awaited: the finish reason of that turn
    chat_settings: Mapping[str, object] | None = None  # internal: if each prompt had its own tools or variables

    @property
    def text(self) -> str:
        """Of the model's last finished turn."""
        return self.turns[-1] if self.turns else ""

    @property
    def images(self) -> list[Any]:
        """The prompt's images and videos, and then the environment's."""
        return [*named_in(self.prompt), *self.environment_images]

    def latest_turn(self) -> tuple[list[int], list[int]]:
        """All tokens before the model's latest turn, and that turn's."""
        end = next((at for at in range(len(self.mask), 0, -1) if self.mask[at - 1]), 0)
        start = next((at for at in range(end, 0, -1) if not self.mask[at - 1]), 0)
        start = self.turn_start if start < self.turn_start < end else start  # after a reply of no tokens
        return self.prompt_tokens + self.tokens[:start], self.tokens[start:end]

    def copy(self) -> "Sample":
        lists: dict[str, Any] = {name: list(value) for name, value in vars(self).items() if isinstance(value, list)}
        return replace(self, **lists)


Group = list[Sample]


@dataclass
class Carried:
    """What the call that resumes a Rollouts takes over beside its samples. It is not pickled."""

    calls: dict[int, tuple[Sample, Future[Any]]] = field(default_factory=dict)  # of the environment, by `id(sample)`
    environment: "EnvironmentCalls | None" = None  # which runs them
    weight_version: int = 0  # the least that the engine may have; a resumed run's is above those of its samples


@dataclass(frozen=True)
class Rollouts:
    """Finished groups in the order of their prompts. Tensors have a row for each of `samples`, padded on the right."""

    groups: list[Group]
    unfinished: list[Group]  # `rollout(resume=...)` continues these

    def __post_init__(self) -> None:
        vars(self)["_carried"] = Carried()

    def __reduce__(self) -> tuple[Any, ...]:
        """The version goes first, so that it is checked before anything that a later release may have added."""
        is_waiting = any(sample.waiting_after for group in self.unfinished for sample in group)
        has_images = any(sample.environment_images for group in self.groups + self.unfinished for sample in group)
        return (
            _unpickled,
            (VERSION if has_images else 2 if is_waiting else 1,),
            {"groups": self.groups, "unfinished": self.unfinished},
        )

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group]

    @property
    def prompt_tokens(self) -> list[list[int]]:
        return [sample.prompt_tokens for sample in self.samples]

    @property
    def tokens(self) -> list[list[int]]:
        return [sample.tokens for sample in self.samples]

    @property
    def images(self) -> list[list[Any]]:
        """For `log_probs`."""
        return [sample.images for sample in self.samples]

    @property
    def prompt_ids(self) -> Tensor:
        return _padded(self.prompt_tokens, 0, torch.long)

    @property
    def prompt_mask(self) -> Tensor:
        return _padded([[True] * len(tokens) for tokens in self.prompt_tokens], False, torch.bool)

    @property
    def token_ids(self) -> Tensor:
        return _padded(self.tokens, 0, torch.long)

    @property
    def mask(self) -> Tensor:
        """True for the tokens to train on: the model's own, in samples that did not fail."""
        return _padded([[own and not each.error for own in each.mask] for each in self.samples], False, torch.bool)

    @property
    def log_probs(self) -> Tensor:
        return _padded([sample.log_probs for sample in self.samples], 0, torch.float32)

    @property
    def weight_versions(self) -> Tensor:
        return _padded([sample.weight_versions for sample in self.samples], -1, torch.long)

    @property
    def routed_experts(self) -> Tensor | None:
        """[sample, position from the prompt's start, expert layer, top-k], padded with -1."""
        rows = [sample.routed_experts or [] for sample in self.samples]
        if (some := next(filter(None, rows), None)) is None:
            return None
        return _padded(rows, [[-1] * len(layer) for layer in some[0]], torch.int32)


def carried_by(rollouts: Rollouts) -> Carried:
    return vars(rollouts)["_carried"]


def _unpickled(version: int) -> Rollouts:
    """Saved rollouts name this function and the classes that they hold, so none of those may move."""
    checks.format_version("This Rollouts", version, VERSION)
    return Rollouts([], [])


def _padded(rows: list[list[Any]], padding: Any, dtype: torch.dtype) -> Tensor:
    width = max(map(len, rows), default=0)
    values = [row + [padding] * (width - len(row)) for row in rows]
    return torch.tensor(values, dtype=dtype, device="cpu") if rows else torch.empty(0, 0, dtype=dtype, device="cpu")
