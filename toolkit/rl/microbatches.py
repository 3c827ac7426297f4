"""A call's sequences as microbatches, each a tree in which every distinct prefix is there once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.engines.step.multimodal import grid_positions
from megaroll.models.architecture import Experts
from megaroll.models.training.routing import OWN_CHOICE


class Trajectory(NamedTuple):
    prompt: list[int]
    continuation: list[int]
    placeholders: Sequence[MultimodalPlaceholder] = ()
    routes: np.ndarray | None = None  # [input, expert layer, top-k]

    @property
    def inputs(self) -> list[int]:
        return (self.prompt + self.continuation)[:-1] if self.continuation else []


class PrefixTree:
    """The tokens to run. A token's bits depend on nothing but its prefix, and on the experts replayed for that."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.position_ids: list[int] = []
        self.routes: list[np.ndarray] = []
        self.placeholders: list[tuple[int, MultimodalPlaceholder]] = []  # each with its first row
        self.grids: list[tuple[int, np.ndarray]] = []  # the same rows, each with its mRoPE positions
        self.sequences: list[np.ndarray] = []  # the rows of each
        self.outputs: list[int] = []  # the row that predicts each of `targets`
        self.targets: list[int] = []
        self._children: dict[tuple[int, object], int] = {}

    def add(self, trajectory: Trajectory, max_tokens: int | None = None) -> bool:
        """Returns False, and adds nothing, if new rows would take a tree that has some beyond `max_tokens`."""
        steps = list(_steps(trajectory))
        rows = [-1]
        for key, *_ in steps:
            if (row := self._children.get((rows[-1], key))) is None:
                break
            rows.append(row)
        shared = len(rows) - 1
        if max_tokens and self.tokens and len(steps) - shared > max(0, max_tokens - len(self.tokens)):
            return False
        for key, token, position_id, placeholder in steps[shared:]:
            self._children[rows[-1], key] = len(self.tokens)
            rows.append(len(self.tokens))
            self.tokens.append(token)
            self.position_ids.append(position_id)
            if placeholder:
                self.placeholders.append((rows[-1], placeholder))
                if placeholder.grid is not None:
                    earlier = (each for each in trajectory.placeholders if each.start < placeholder.start)
                    first_id = placeholder.start - sum(each.position_delta for each in earlier)
                    self.grids.append(
                        (rows[-1], first_id + grid_positions(placeholder.grid, range(placeholder.length)))
                    )
        if trajectory.routes is not None:
            self.routes.append(trajectory.routes[shared:])
        self.sequences.append(np.array(rows[1:]))
        self.outputs += rows[len(trajectory.prompt) :]
        self.targets += trajectory.continuation
        return True


def split(trajectories: Sequence[Trajectory], max_tokens: int | None) -> list[PrefixTree]:
    """In their order. A sequence that is longer than `max_tokens` is never cut."""
    trees: list[PrefixTree] = []
    for trajectory in trajectories:
        if trajectory.continuation and not (trees and trees[-1].add(trajectory, max_tokens)):
            trees.append(PrefixTree())
            trees[-1].add(trajectory)
    return trees


def filler() -> PrefixTree:
    return split([Trajectory([0], [0])], None)[0]


def with_routes(trajectories: list[Trajectory], routed_experts: Any, experts: Experts | None) -> list[Trajectory]:
    """`routed_experts` is `Rollouts.routed_experts`, or a list of `Sample.routed_experts`."""
    if experts is None:
        raise InvalidInputError("This model has no experts; leave routed_experts out.")
    if isinstance(routed_experts, torch.Tensor):
        routed_experts = routed_experts.cpu().numpy()
    is_sized = isinstance(routed_experts, list | tuple) or getattr(routed_experts, "ndim", 0) > 0
    if not is_sized or len(routed_experts) != len(trajectories):
        raise InvalidInputError(f"routed_experts needs an entry for each of the {len(trajectories)} sequences.")
    routed = [
        each._replace(routes=_checked_routes(given, len(each.inputs), experts))
        for each, given in zip(trajectories, routed_experts, strict=True)
    ]
    # A failed sample's routes end early. If all do, they are those of other sequences, or of the continuations alone.
    known = [each.routes[:, 0, 0] != OWN_CHOICE for each in routed if each.routes is not None and len(each.routes)]
    if any(each.any() for each in known) and not any(each[-1] for each in known):
        raise InvalidInputError(
            "routed_experts ends before the sequences do; it must cover every token but the last, "
            "from the start of the prompt."
        )
    return routed


def _checked_routes(given: Any, length: int, experts: Experts) -> np.ndarray:
    shape = len(experts.layers), experts.topk
    routes = np.full((length, *shape), OWN_CHOICE, np.int32)
    try:
        values = np.asarray([] if given is None else given.cpu() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError):
        values = np.zeros(())
    if values.shape[:1] == (0,):
        return routes
    if values.shape[1:] != shape or values.dtype.kind not in "iu":
        raise InvalidInputError(
            f"Each sequence's routed_experts must be integers of shape [positions, {shape[0]} expert layers, "
            f"top-{shape[1]}], as a rollout gives them."
        )
    values = np.sort(values[:length].astype(np.int64))
    given_rows = values[(values != OWN_CHOICE).any(-1)]
    if (given_rows < 0).any() or (given_rows >= experts.num_experts).any() or (np.diff(given_rows) == 0).any():
        raise InvalidInputError(
            f"routed_experts must give each token {shape[1]} different experts from 0 to {experts.num_experts - 1}, "
            f"or only {OWN_CHOICE}."
        )
    routes[: len(values)] = values
    return routes


def _steps(trajectory: Trajectory) -> Iterator[tuple[object, int, int, MultimodalPlaceholder | None]]:
    """For each input: what tells it from its siblings, its token, its position id, and a placeholder that it starts."""
    starting = {placeholder.start: placeholder for placeholder in trajectory.placeholders}
    position_delta = 0
    for position, token in enumerate(trajectory.inputs):
        key: object = token
        if placeholder := starting.get(position):
            position_delta += placeholder.position_delta
            key = placeholder.key, position_delta, placeholder.grid
        if trajectory.routes is not None:
            key = key, trajectory.routes[position].tobytes()
        yield key, token, max(0, position - position_delta), placeholder
