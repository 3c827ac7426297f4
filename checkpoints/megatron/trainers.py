"""Where verl, NeMo RL, ms-swift and slime put the model inside the folder of one step."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.files import INCOMPLETE, parsing, read_json
from megaroll.checkpoints.huggingface import reader as hf_reader
from megaroll.checkpoints.megatron import reader as megatron_reader
from megaroll.checkpoints.megatron import yaml_configs
from megaroll.checkpoints.tokenizers import holds_tokenizer

_ROLES = ("actor", "policy")  # verl's and NeMo RL's names for the model that generates, beside a critic
_VERL_ADAPTERS = ("lora_adapter", "adapter_checkpoint", "huggingface/adapter", "model/huggingface/adapter")
_VERL_RANK_FILES = ("model_world_size_*_rank_*.pt", "model/mp_rank_*/model.pt")  # FSDP; Megatron before verl 0.4.1
_VERL_LAST_FILES = ("data.pt", "data_0.pt", "ckpt_contents.json", "actor/ckpt_contents.json")


def find_model(step: Path) -> Path | None:
    """The Megatron iteration or the Hugging Face folder that is `step` or lies in it. It may be incomplete."""
    with parsing(step):
        if megatron_reader.is_iteration(step):
            return step
        role = next((step / name for name in _ROLES if (step / name).is_dir()), step)
        return _in_verl(role) or _in_nemo_rl(role) or _in_swift(role)


def require_model(step: Path) -> Path:
    if (model := find_model(step)) is None:
        raise CheckpointError(f"{step} holds no weights. {INCOMPLETE}")
    return model


def check_files(model: Path) -> None:
    """Raise CheckpointError unless every file of a folder that `find_model` gave is there in full."""
    if megatron_reader.is_iteration(model):
        has_settings = bool(megatron_reader.read_saved(model).settings)
        if not has_settings and model.name != "dist_ckpt":  # verl saves no arguments
            raise CheckpointError(f"{model} has no settings. {INCOMPLETE}")
        if _swift_arguments(model.parent).get("save_safetensors"):
            raise CheckpointError(f"{model.parent} has not all of its safetensors. {INCOMPLETE}")
        return
    read_json(model / "config.json")
    hf_reader.open_weights(model)
    if _swift_arguments(model) and not holds_tokenizer(model):  # ms-swift writes the tokenizer last
        raise CheckpointError(f"{model} has no tokenizer. {INCOMPLETE}")


def verl_has_finished(step: Path) -> bool:
    """Whether verl has written one of the files that follow the model's."""
    return any((step / name).exists() for name in _VERL_LAST_FILES)


def verl_has_pruned(step: Path) -> bool:
    """`max_actor_ckpt_to_keep` deletes an old step's `actor/`, and leaves the data loader's state."""
    return (step / "data.pt").exists() and not (step / "actor").exists()


def with_policy_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """NeMo RL tokenizes as its own config says, whatever tokenizer it tells Megatron of."""
    policy = next((folder for folder in checkpoint.path.absolute().parents[:3] if folder.name == "policy"), None)
    if policy is None:
        return checkpoint
    source = checkpoint.tokenizer_source
    if holds_tokenizer(policy / "tokenizer"):
        return replace(checkpoint, tokenizer_source=source.at(policy / "tokenizer"))
    if not (path := policy.with_name("config.yaml")).exists():
        return checkpoint
    with parsing(path):
        settings = yaml_configs.load(path).get("policy") or {}
        tokenizer = settings.get("tokenizer") or {}
        if tokenizer.get("name") not in (None, settings.get("model_name")):
            source = source.at(tokenizer["name"])
        if "{" in (tokenizer.get("chat_template") or ""):  # else it is "default", or the path of a template
            source = replace(source, chat_template=tokenizer["chat_template"])
    return replace(checkpoint, tokenizer_source=source)


def _in_verl(actor: Path) -> Path | None:
    """`huggingface/` has weights only if verl exported them; if it did, `dist_ckpt/` may hold just the optimizer."""
    roots = (actor / "model", actor)  # verl 0.9 added the first
    root = next((root for root in roots if (root / "huggingface").is_dir() or (root / "dist_ckpt").is_dir()), None)
    if root is not None:
        if adapter := next((actor / name for name in _VERL_ADAPTERS if (actor / name).is_dir()), None):
            raise UnsupportedError(f"{actor} was trained with LoRA; load its base model, with the adapter {adapter}.")
        if hf_reader.has_weights(root / "huggingface"):
            return root / "huggingface"
        if (root / "dist_ckpt").is_dir() and megatron_reader.is_iteration(root / "dist_ckpt"):
            return root / "dist_ckpt"
    if any(any(actor.glob(pattern)) for pattern in _VERL_RANK_FILES):
        raise UnsupportedError(
            f"{actor} has a file of verl's own for each rank; join them with verl's model_merger, "
            "or train with hf_model in save_contents."
        )
    return root / "huggingface" if root and (root / "huggingface" / "config.json").exists() else None


def _in_nemo_rl(policy: Path) -> Path | None:
    weights = policy / "weights"
    if (weights / "iter_0000000").is_dir():  # at every step, since NeMo RL does not advance Megatron's count
        return weights / "iter_0000000"
    if (weights / "model" / "consolidated").is_dir():
        return weights / "model" / "consolidated"
    if policy.name == "policy" and ((weights / "model").is_dir() or (weights / ".metadata").exists()):
        raise UnsupportedError(
            f"{weights} holds the shards of NeMo RL's DTensor backend; convert them with its convert_dcp_to_hf.py, "
            "or train with save_consolidated."
        )
    return None


def _in_swift(step: Path) -> Path | None:
    """Also any other step that is a Hugging Face folder, as those of slime and of transformers' Trainer are."""
    if hf_reader.has_weights(step):
        return step
    arguments = _swift_arguments(step)
    is_lora = "lora" in (arguments.get("tuner_type"), arguments.get("train_type"))
    if is_lora and arguments.get("merge_lora") and arguments.get("save_safetensors"):
        raise CheckpointError(f"{step} has an adapter, and its merged model is not whole. {INCOMPLETE}")
    if (step / "adapter_config.json").exists():
        raise UnsupportedError(f"{step} holds only an adapter; give it to a LoRARequest.")
    # Without optimizer state, ms-swift puts only its arguments into the iteration, and the weights beside it.
    iteration = next((folder for folder in step.glob("iter_*") if megatron_reader.is_iteration(folder)), None)
    return iteration or (step if (step / "config.json").exists() else None)


def _swift_arguments(step: Path) -> dict[str, Any]:
    """ms-swift copies them into a step's folder before anything else."""
    path = step / "args.json"
    return read_json(path) if step.name.startswith("checkpoint-") and path.exists() else {}
