"""A torch optimizer's state under the names of unsharded tensors, in both directions."""

from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from megaroll.base.errors import CheckpointError, InvalidInputError, RankError, UnsupportedError
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.training_state import OptimizerState, Outline, encode_checked, in_file_order
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import Shapes
from megaroll.models.weights import Shard
from megaroll.rl import master_weights

_MASTER = "master_weight"


def collect(
    optimizer: Any, shards: list[Shard], shapes: Shapes, ranks: Ranks
) -> tuple[OptimizerState, Outline, list[Shard]]:
    """The whole model's state, the outline of its tensors, and this rank's shards of them. All ranks must call."""
    held = []
    outline: Outline = {}
    numbers = {}
    scalars: dict[str, dict[str, Any]] = {}
    with ranks.together(ranks.world):
        for number, shard in _members(optimizer, shards):
            parameter = shard.tensor
            numbers[shard.name] = number
            entries = dict(optimizer.state.get(parameter, {}))
            if parameter.requires_grad and master_weights.has_master(parameter):
                entries[_MASTER] = master_weights.master_of(parameter)
            for key, value in entries.items():
                name = f"{shard.name}/{key}"
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    held.append(Shard(SimpleNamespace(value=value), "value", name, shard.part))
                    outline[name] = shapes[shard.name], value.dtype
                elif _is_scalar(value):
                    scalars.setdefault(shard.name, {})[key] = _on_host(value)
                else:
                    raise UnsupportedError(
                        f"{type(optimizer).__name__}'s {key} is neither a number nor shaped like its Parameter, so it "
                        "cannot be resharded; save optimizer.state_dict() on each rank yourself."
                    )
        groups = [
            {key: _on_host(value) for key, value in group.items() if key not in ("params", "param_names")}
            for group in optimizer.param_groups
        ]
        encode_checked("The optimizer's settings", (groups, scalars))
    reports = ranks.exchange(ranks.world, (repr(groups), outline, numbers, scalars))
    if len({settings for settings, *_ in reports}) > 1:
        raise RankError("The ranks' optimizers differ in their groups or settings; give each rank the same groups.")
    for _, their_outline, their_numbers, their_scalars in reports:
        outline |= their_outline
        numbers |= their_numbers
        scalars |= their_scalars
    return OptimizerState(type(optimizer).__name__, groups, numbers, scalars), in_file_order(outline), held


def prepare(
    optimizer: Any, shards: list[Shard], shapes: Shapes, saved: OptimizerState, tensors: Mapping[str, LazyTensor]
) -> Callable[[], None]:
    """Check and read this rank's state. Returns the function that installs it, once the weights are in place."""
    members = list(_members(optimizer, shards))
    if (saved.kind, len(saved.groups)) != (type(optimizer).__name__, len(optimizer.param_groups)):
        raise CheckpointError(
            f"The run's optimizer was {saved.kind} with {len(saved.groups)} parameter groups; build the same one."
        )
    keys: dict[str, list[str]] = {}
    for name in tensors:
        owner, _, key = name.partition("/")
        keys.setdefault(owner, []).append(key)
    numbers = {shard.name: number for number, shard in members}
    for shard in shards:
        if saved.group_numbers.get(shard.name) != numbers.get(shard.name):
            raise CheckpointError(
                f"The run's optimizer had {shard.name} in another group, or none; build the same one."
            )
    states = {
        shard.name: {key: read_shard(shard, tensors[f"{shard.name}/{key}"], shapes) for key in keys.get(shard.name, ())}
        for _, shard in members
    }

    def install() -> None:
        optimizer.state.clear()
        for group, settings in zip(optimizer.param_groups, saved.groups, strict=True):
            group.update({key: _beside(value, group.get(key)) for key, value in settings.items()})
        for number, shard in members:
            parameter = shard.tensor
            group = optimizer.param_groups[number]
            state = {key: value.to(parameter.device) for key, value in states.pop(shard.name).items()}
            master = state.pop(_MASTER, parameter)
            if parameter.requires_grad and master_weights.has_master(parameter):
                master_weights.master_of(parameter).copy_(master)
            elif master is not parameter:  # the run goes on in float32
                parameter.copy_(master)
            for key, value in saved.scalars.get(shard.name, {}).items():
                stays_on_host = key == "step" and not (group.get("fused") or group.get("capturable"))  # torch's rule
                state[key] = _beside(value, value if stays_on_host else parameter)
            if state:
                optimizer.state[parameter] = state

    return install


def read_shard(shard: Shard, whole: LazyTensor, shapes: Shapes) -> Tensor:
    """The part of `whole` that goes with `shard`, on the host and in the shape of its Parameter."""
    if whole.shape != shapes[shard.name]:
        raise CheckpointError(
            f"The run's {shard.name} is {list(whole.shape)}, not {list(shapes[shard.name])}; build the same model."
        )
    value = torch.zeros(shard.tensor.shape, dtype=whole.dtype, device="cpu")
    parts = [shard.read(lambda _, rows, columns: whole.read(rows, columns), run) for run in shard.part.rows]
    value[: shard.part.shape[0]] = torch.cat(parts)
    return value


def _members(optimizer: Any, shards: list[Shard]) -> Iterator[tuple[int, Shard]]:
    """The shard of each of its Parameters, after the number of its group."""
    if not isinstance(optimizer, Optimizer) or hasattr(optimizer, "consolidate_state_dict"):
        raise InvalidInputError(
            f"optimizer must be a torch.optim.Optimizer that holds its own state, not a {type(optimizer).__name__}; "
            "save Megatron's optimizers with Megatron's checkpoints."
        )
    master_weights.end_step(optimizer)
    by_id = {id(shard.tensor): shard for shard in shards}
    for number, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in by_id:
                raise InvalidInputError(
                    f"The optimizer has a Parameter of shape {list(parameter.shape)} that is not the model's; give it "
                    "an optimizer of its own, and save both state dicts in `extra`."
                )
            yield number, by_id[id(parameter)]


def _is_scalar(value: object) -> bool:
    return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _on_host(value: Any) -> Any:
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _beside(value: Any, other: Any) -> Any:
    """A tensor's own copy, on the device of `other`."""
    if not isinstance(value, Tensor):
        return value
    return value.to(other.device if isinstance(other, Tensor) else "cpu", copy=True)
