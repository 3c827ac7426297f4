"""What a trainer really builds from Megatron-LM's arguments, where that is not what the arguments say."""

import enum
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.huggingface import spellings
from megaroll.checkpoints.megatron import args as megatron_args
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
_OWN_ARGUMENTS = {
    "slime": {"hf_checkpoint", "rollout_batch_size"},
    "ms-swift": {"partial_rotary_factor", "hf_model_type", "train_type", "tuner_type"},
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

# Megatron-LM parsed and saved these two arguments long before it passed them to GPTModel. A checkpoint states no
# release, but holds every argument that its release had. So for each factor: the value that GPTModel takes when it is
# not passed, an argument added shortly before pretrain_gpt.py began to pass it, and one added after.
_FACTORS = {
    "rope_scaling_factor": (8.0, "logit_dtype", "attn_logit_softcapping"),  # passed from 0.20
    "rotary_seq_len_interpolation_factor": (None, "yarn_beta_fast", "stream_ckpt_dequant"),  # passed from 0.19
}


class _Factor(enum.Enum):
    APPLIED = enum.auto()
    IGNORED = enum.auto()
    UNKNOWN = enum.auto()


def trainer_of(args: Mapping[str, Any]) -> str | None:
    """The framework on top of Megatron-LM that saved `args`, if we know it."""
    return next((trainer for trainer, names in _OWN_ARGUMENTS.items() if args.keys() & names), None)


def corrected_config(
    args: Mapping[str, Any], overridden: Collection[str], is_fork: bool
) -> tuple[dict[str, Any], list[str]]:
    """The config fields of the model that was trained, and warnings for the user.

    `args` already holds the overrides, whose values stand. `is_fork` says that it has arguments of unknown origin.
    """
    args, warnings = dict(args), []
    if megatron_args.to_config(args).get("position_embedding_type") == "rope" and not args.get("enable_gpt_oss"):
        for name in _FACTORS:
            if name not in overridden and (warning := _drop_if_ignored(args, name, is_fork)):
                warnings.append(warning)
    changes: dict[str, Any] = {}
    if args.get("enable_gpt_oss"):
        changes |= _MODELOPT_GPT_OSS
    if args.get("export_qk_l2_norm"):
        changes["qk_l2_norm"] = True
    if args.get("use_shared_expert_gate"):
        changes["moe_shared_expert_gate"] = True
    if "partial_rotary_factor" in args or isinstance(args.get("rope_scaling"), Mapping):
        changes |= _swift_rope(args)
    # ms-swift's rope_scaling is an input of the changes, and not the config field of that name.
    kept = {megatron_args.field_of(name) for name in overridden if name != "rope_scaling"}
    changes = {name: value for name, value in changes.items() if name not in kept}
    return megatron_args.to_config(args) | changes, warnings


def has_placeholder_length(args: Mapping[str, Any]) -> bool:
    """slime fills max_position_embeddings in from seq_length, and that with 4,096. RoPE needs neither."""
    length = args.get("max_position_embeddings")
    is_copy = length == (args.get("seq_length") or length)
    return is_copy and (length == _PLACEHOLDER_LENGTH or trainer_of(args) == "slime")


def _drop_if_ignored(args: dict[str, Any], name: str, is_fork: bool) -> str | None:
    """Give the factor `name` the value that training used. Returns a warning if that is not the saved one."""
    saved, default = args.get(name), _FACTORS[name][0]
    if name == "rope_scaling_factor":
        has_effect = args.get("use_rope_scaling") and saved not in (None, default)
    else:
        has_effect = saved not in (None, 1)
    if not has_effect or (fate := _fate_of(args, name, is_fork)) is _Factor.APPLIED:
        return None
    as_saved, as_default = override_flags({name: saved}), override_flags({name: default})
    if fate is _Factor.UNKNOWN:
        raise CheckpointError(
            f"The checkpoint saves {name}={saved!r:.40}, which some of Megatron-LM's releases and scripts apply and "
            f"others ignore, and it does not show which trained it. Pass {as_saved} if your script gave the factor "
            f"to GPTModel, or {as_default} if it did not."
        )
    args[name] = default
    trainer = trainer_of(args) or "its release of Megatron-LM"
    return (
        f"The checkpoint saves {name}={saved!r:.40}, but {trainer} trains with {default} whatever that says, and so "
        f"does megaroll. If your script gave the factor to GPTModel, pass {as_saved}; {as_default} silences this."
    )


def _fate_of(args: Mapping[str, Any], name: str, is_fork: bool) -> _Factor:
    _, added_before, added_after = _FACTORS[name]
    if trainer_of(args) == "ms-swift":
        return _Factor.APPLIED
    if trainer_of(args) == "slime":  # in this mode Megatron-Bridge builds the model, from the Hugging Face config
        return _Factor.UNKNOWN if args.get("megatron_to_hf_mode") == "bridge" else _Factor.IGNORED
    if "lr_decay_style" not in args:  # not from Megatron-LM's parser: a script saved just what describes its model
        return _Factor.APPLIED
    if added_before not in args:
        return _Factor.UNKNOWN if is_fork else _Factor.IGNORED
    # train_rl.py and ModelOpt kept builders of their own, which pass neither factor.
    has_own_builder = any(args.get(flag) for flag in ("perform_rl_step", "modelopt_enabled", "export_te_mcore_model"))
    return _Factor.APPLIED if added_after in args and not has_own_builder else _Factor.UNKNOWN


def _swift_rope(args: Mapping[str, Any]) -> dict[str, Any]:
    """ms-swift 3 replaces GPTModel's frequencies with those of transformers (swift/megatron/model/rope.py)."""
    percent = args.get("partial_rotary_factor") or 1.0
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
