"""What a trainer really builds from Megatron-LM's arguments, where that is not what the arguments say."""

import enum
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.huggingface import spellings
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import hybrids
from megaroll.checkpoints.megatron.settings import override_flags

# The arguments that `corrected_config` reads.
NAMES = {
    "enable_gpt_oss",
    "export_qk_l2_norm",
    "megatron_to_hf_mode",
    "partial_rotary_factor",
    "rope_scaling",
    "use_shared_expert_gate",
}
# Every release of the framework saves all of these, and Megatron-LM none. One alone could be any script's own.
_OWN_ARGUMENTS = {
    "slime": {"hf_checkpoint", "rollout_batch_size"},
    "ms-swift": {"rope_scaling", "torch_dtype"},
}
_PLACEHOLDER_LENGTH = 4096

# ModelOpt's builder puts these on the config for --enable-gpt-oss (megatron/post_training/model_builder.py).
_MODELOPT_GPT_OSS = {
    "position_embedding_type": "yarn",
    "yarn_rotary_scaling_factor": 32.0,
    "yarn_original_max_position_embeddings": 131072,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": False,
}


class _History(NamedTuple):
    """When Megatron-LM's scripts began to pass an argument to the model, long after they first parsed and saved it.

    A checkpoint states no release, but holds every argument that its release had.
    """

    default: float | None  # what the model takes when the argument is not passed
    added_before: str  # an argument that was added shortly before the scripts began to pass this one
    added_after: str


_LATE_ARGUMENTS = {
    "rope_scaling_factor": _History(8.0, "logit_dtype", "attn_logit_softcapping"),  # passed from 0.20
    "rotary_seq_len_interpolation_factor": _History(None, "yarn_beta_fast", "stream_ckpt_dequant"),  # from 0.19
    "rotary_base": _History(10000, "logit_dtype", "attn_logit_softcapping"),  # by pretrain_vlm.py, from 0.20
}


class _Fate(enum.Enum):
    APPLIED = enum.auto()
    IGNORED = enum.auto()
    UNKNOWN = enum.auto()


def trainer_of(args: Mapping[str, Any]) -> str | None:
    """The framework on top of Megatron-LM that saved `args`, if we know it."""
    return next((trainer for trainer, names in _OWN_ARGUMENTS.items() if args.keys() >= names), None)


def corrected_config(
    args: Mapping[str, Any], overridden: Collection[str], is_fork: bool, has_tower: bool = False
) -> tuple[dict[str, Any], list[str]]:
    """The config fields of the model that was trained, and warnings for the user.

    `args` already holds the overrides, whose values stand. `is_fork` says that it has arguments of unknown origin,
    and `has_tower` that it is a vision-language model's.
    """
    args, warnings = dict(args), []
    if megatron_args.to_config(args).get("position_embedding_type") == "rope" and not args.get("enable_gpt_oss"):
        for name in _LATE_ARGUMENTS:
            if name not in overridden and _has_effect(args, name):
                fate = _fate_of(args, name, is_fork, has_tower)
                if fate is not _Fate.APPLIED:
                    warnings.append(_drop_or_refuse(args, name, fate))
    changes: dict[str, Any] = {}
    if args.get("enable_gpt_oss"):
        changes |= _MODELOPT_GPT_OSS
    if args.get("export_qk_l2_norm"):
        changes["qk_l2_norm"] = True
    if args.get("use_shared_expert_gate"):
        changes["moe_shared_expert_gate"] = True
    replaces_frequencies = trainer_of(args) == "ms-swift" and "partial_rotary_factor" in args
    if replaces_frequencies or isinstance(args.get("rope_scaling"), Mapping):
        changes |= _swift_rope(args)
    elif args.get("partial_rotary_factor"):
        changes["rotary_percent"] = args["partial_rotary_factor"]
    # ms-swift's rope_scaling is an input of the changes, and not the config field of that name.
    kept = {megatron_args.field_of(name) for name in overridden if name != "rope_scaling"}
    changes = {name: value for name, value in changes.items() if name not in kept}
    return megatron_args.to_config(args) | changes, warnings


def has_placeholder_length(args: Mapping[str, Any]) -> bool:
    """slime fills max_position_embeddings in from seq_length, and that with 4,096. RoPE needs neither."""
    length = args.get("max_position_embeddings")
    is_copy = length == (args.get("seq_length") or length)
    return is_copy and (length == _PLACEHOLDER_LENGTH or trainer_of(args) == "slime")


def _has_effect(args: Mapping[str, Any], name: str) -> bool:
    if name == "rope_scaling_factor" and not args.get("use_rope_scaling"):
        return False
    if name == "rotary_seq_len_interpolation_factor":
        return args.get(name) not in (None, 1)
    return args.get(name) not in (None, _LATE_ARGUMENTS[name].default)


def _drop_or_refuse(args: dict[str, Any], name: str, fate: _Fate) -> str:
    """Give an ignored argument the value that training used, and return a warning."""
    saved = args[name]
    default = _LATE_ARGUMENTS[name].default
    as_saved = override_flags({name: saved})
    as_default = override_flags({name: default})
    if fate is _Fate.UNKNOWN:
        raise CheckpointError(
            f"The checkpoint saves {name}={saved!r:.40}, which some of Megatron-LM's releases and scripts apply and "
            f"others ignore, and it does not show which trained it. Pass {as_saved} if your script gave it to the "
            f"model, or {as_default} if it did not."
        )
    args[name] = default
    trainer = trainer_of(args) or "its release of Megatron-LM"
    return (
        f"The checkpoint saves {name}={saved!r:.40}, but {trainer} trains with {default} whatever that says, and so "
        f"does megaroll. If your script gave it to the model, pass {as_saved}; {as_default} silences this."
    )


def _fate_of(args: Mapping[str, Any], name: str, is_fork: bool, has_tower: bool) -> _Fate:
    history = _LATE_ARGUMENTS[name]
    trainer = trainer_of(args)
    if "lr_decay_style" not in args and trainer is None:  # a script saved just what describes its model
        return _Fate.APPLIED
    if name == "rotary_base":
        # Only pretrain_vlm.py left it out. That script reads mock data alone, so whoever trained with it edited it.
        is_pretrain_vlm = has_tower and not args.get("language_model_type")
        return _Fate.UNKNOWN if is_pretrain_vlm and history.added_after not in args else _Fate.APPLIED
    if trainer == "ms-swift":
        return _Fate.APPLIED
    if trainer == "slime":  # in this mode Megatron-Bridge builds the model, from the Hugging Face config
        return _Fate.UNKNOWN if args.get("megatron_to_hf_mode") == "bridge" else _Fate.IGNORED
    if hybrids.is_hybrid(args):  # its builders are others, whose history we have not followed
        return _Fate.UNKNOWN
    llava_lacks_it = has_tower and name == "rotary_seq_len_interpolation_factor"
    if llava_lacks_it or history.added_before not in args:
        return _Fate.UNKNOWN if is_fork else _Fate.IGNORED
    # train_rl.py and ModelOpt kept builders of their own, which pass neither factor.
    has_own_builder = any(args.get(flag) for flag in ("perform_rl_step", "modelopt_enabled", "export_te_mcore_model"))
    return _Fate.APPLIED if history.added_after in args and not has_own_builder else _Fate.UNKNOWN


def _swift_rope(args: Mapping[str, Any]) -> dict[str, Any]:
    """ms-swift 3 replaces GPTModel's frequencies with those of transformers (swift/megatron/model/rope.py)."""
    # The releases without partial_rotary_factor only rescale the frequencies, so rotary_percent stands.
    percent = args.get("partial_rotary_factor", args.get("rotary_percent")) or 1.0
    interpolation = args.get("rotary_seq_len_interpolation_factor")
    given = dict(args.get("rope_scaling") or {})
    given.pop("partial_rotary_factor", None)  # transformers 5 repeats it here
    length = args.get("max_position_embeddings")
    parameters = {
        "rope_type": given.get("type", "default"),
        "factor": None,
        "original_max_position_embeddings": args.get("original_max_position_embeddings") or length,
        **given,
        "rope_theta": args.get("rotary_base") or 10000,
    }
    rope = spellings.read_rope(SimpleNamespace(rope_parameters=parameters, max_position_embeddings=length))
    if parameters["rope_type"] == "yarn" and (percent != 1 or interpolation not in (None, 1)):
        raise UnsupportedError("A rope_scaling of type yarn is not supported with partial or interpolated RoPE.")
    fields = megatron_args.scaling_fields(rope.scaling) | {"rotary_percent": percent}
    if rope.interpolation_factor is not None:
        fields["seq_len_interpolation_factor"] = rope.interpolation_factor * (interpolation or 1)
    return fields
