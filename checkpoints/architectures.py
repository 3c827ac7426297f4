"""Comparing architectures, and storing their fields as plain data."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from megaroll.base.errors import CheckpointError
from megaroll.models import architecture
from megaroll.models.architecture import Architecture, YarnScaling
from megaroll.models.layers.registry import mixer_settings

_CLASS = "class"


def fields_of(model: Architecture) -> dict[str, Any]:
    """With those of its mixer."""
    return vars(model) | (vars(model.mixer) if model.mixer else {})


def with_fields(model: Architecture, values: Mapping[str, Any]) -> Architecture:
    """`replace`, for the names of `fields_of`."""
    of_mixer = {name: value for name, value in values.items() if name not in vars(model)}
    if of_mixer and model.mixer:
        values = {name: values[name] for name in values.keys() - of_mixer} | {"mixer": replace(model.mixer, **of_mixer)}
    return replace(model, **values)


def changes(before: Architecture, after: Architecture) -> dict[str, Any]:
    """The fields that `after` has otherwise. Two mixers of one kind differ in their own fields."""
    old, new = fields_of(before), vars(after)
    if type(before.mixer) is type(after.mixer):
        new = fields_of(after) | {"mixer": before.mixer}
    return {name: value for name, value in new.items() if value != old[name]}


def differences(left: Architecture, right: Architecture) -> list[str]:
    """The fields in which two architectures give different outputs."""
    return list(changes(_essence(left), _essence(right)))


def _essence(model: Architecture) -> Architecture:
    """With one spelling of each setting that has no bearing on the outputs."""
    rope = model.rope
    if rope and isinstance(yarn := rope.scaling, YarnScaling):
        rope = replace(rope, scaling=replace(yarn, attention_factor=round(yarn.attention_factor, 12)))
        model = replace(model, max_positions=max(model.max_positions, yarn.reach))
    return replace(
        model,
        rope=rope,
        mtp_layers=0,
        post_norm_epsilon=None if model.post_norm_epsilon == model.layernorm_epsilon else model.post_norm_epsilon,
        softmax_scale=None if model.softmax_scale == model.kv_channels**-0.5 else model.softmax_scale,
        padded_vocab_size=model.vocab_size,
        add_qkv_bias=model.add_qkv_bias or model.add_bias_linear,
        ffn_hidden_size=model.ffn_hidden_size if model.has_dense_mlp else 0,
    )


def to_plain(value: Any) -> Any:
    """A field of an Architecture as dicts, lists and scalars. Stored files name the classes, so none may be renamed."""
    if names := _field_names(type(value)):
        return {_CLASS: type(value).__name__} | {name: to_plain(getattr(value, name)) for name in names}
    return [to_plain(each) for each in value] if isinstance(value, tuple) else value


def from_plain(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return tuple(from_plain(each) for each in value) if isinstance(value, list) else value
    kind = (vars(architecture) | {each.__name__: each for each in mixer_settings()}).get(value[_CLASS])
    if kind is None or not _field_names(kind):
        raise CheckpointError(f"The checkpoint's architecture has a {value[_CLASS]!r:.40}; upgrade megaroll.")
    return kind(**{name: from_plain(each) for name, each in value.items() if name != _CLASS})


def _field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)] if is_dataclass(kind) else list(getattr(kind, "_fields", ()))
