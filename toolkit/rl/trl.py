"""Rollouts for TRL's GRPOTrainer."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.options import EngineOptions, Layout
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES, Checkpoint
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.lazy import in_memory
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.text import TextGenerationController
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.engines.weights.sources import megatron_tensors
from megaroll.loading import build_model
from megaroll.models import foreign_code
from megaroll.models.parallel.ranks import Ranks
from megaroll.ops.checksums import checksums


@dataclass
class _Policy:
    engine: TextEngine
    state: object  # the trainer's `_state_of`, when its weights were copied


# Their modules and hooks do what the model's config and adapters say.
_TRAINER_PACKAGES = ("transformers.", "peft.", "accelerate.", "trl.", "kernels.", "liger_kernel.", "wandb.", "torch.")

_policies: "weakref.WeakKeyDictionary[Any, _Policy]" = weakref.WeakKeyDictionary()


def trl_rollout_func(prompts: list[Any], trainer: Any, **options: Any) -> dict[str, list[Any]]:
    """Pass it as `GRPOTrainer(rollout_func=...)`; bind engine options with `functools.partial`.

    The engine is built from `trainer.model` at the first call, and takes its weights whenever they have changed.
    """
    settings = trainer.args
    step = trainer.state.global_step
    if getattr(settings, "generation_kwargs", None):
        raise UnsupportedError("generation_kwargs are not supported; use GRPOConfig's own sampling settings.")
    params = SamplingParams(
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k or 0,
        min_p=settings.min_p or 0.0,
        repetition_penalty=settings.repetition_penalty,
        max_tokens=settings.max_completion_length,
        logprobs_mode="scaled",  # as TRL computes its own
    )
    foreign_code.check_tree(trainer.model, "", _TRAINER_PACKAGES)
    state = step, _state_of(trainer.model)
    if (policy := _policies.get(trainer)) is None:
        with _weights_of(trainer.model) as tensors:
            policy = _policies[trainer] = _Policy(_new_engine(trainer, tensors, options), state)
        weakref.finalize(trainer, policy.engine.close)
    elif policy.state != state:
        with _weights_of(trainer.model) as tensors:
            policy.engine.update_weights(tensors, version=step)
        policy.state = state
    template = {"chat_template": trainer.chat_template} if getattr(trainer, "chat_template", None) else {}
    policy.engine.wake()
    try:
        # The prompts come repeated, and each copy draws from a stream of its own.
        results = policy.engine.generate(
            list(prompts),
            sampling_params=params,
            chat_template_kwargs=template | (settings.chat_template_kwargs or {}),
            tools=getattr(trainer, "tools", None),
        )
    finally:
        policy.engine.sleep()
    if failed := next((result for result in results if result.error), None):
        raise InvalidInputError(f"Prompt {failed.prompt_index} of this batch failed: {failed.error}")
    return {
        "prompt_ids": [result.prompt_tokens for result in results],
        "completion_ids": [result.generated_tokens for result in results],
        "logprobs": [result.generated_log_probs for result in results],
    }


def _new_engine(trainer: Any, tensors: dict[str, torch.Tensor], options: dict[str, Any]) -> TextEngine:
    model = trainer.model
    ranks = Ranks(EngineOptions.timeout_in(options))
    with ranks.together(ranks.world):
        architecture = hf_config.to_architecture(hf_config.parse_config(model.config.to_dict()))
        if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:  # see `_head_untied`
            architecture = replace(architecture, tied_embeddings=False)
        ends = model.generation_config.eos_token_id
        checkpoint = Checkpoint(
            path=Path(model.config.name_or_path),
            format="huggingface",
            architecture=architecture,
            tensors=megatron_tensors({name: in_memory(tensor) for name, tensor in tensors.items()}, architecture),
            tokenizer_source=TokenizerSource(),
            end_tokens=tuple(ends if isinstance(ends, list) else [] if ends is None else [ends]),
        )
        precision = EngineOptions.from_keywords(options).precision
    built = build_model(checkpoint, Layout(), ranks, model.device, None, precision=precision)
    controller = TextGenerationController(built, trainer.processing_class)
    engine = TextEngine(controller, **{"random_seed": trainer.args.seed} | options | {"share_prompts": False})
    EngineCore.of(engine).close_callbacks.append(ranks.close)
    return engine


def _state_of(model: Any) -> object:
    """It differs if the weights or the adapters' switches do. Neither needs an optimizer step to change."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in model.parameters():
        if hasattr(tensor, "ds_id") or hasattr(tensor, "placements"):
            raise UnsupportedError("FSDP and ZeRO stage 3 are not supported; train with whole parameters on each rank.")
        if tensor.dtype in WEIGHT_DTYPES and not tensor.is_meta:
            by_device.setdefault(tensor.device, []).append(tensor)
    switches = [
        (layer.active_adapters, layer.merged_adapters, layer.disable_adapters, getattr(layer, "scaling", None))
        for layer in _adapter_layers(model)
    ]
    return [checksums(tensors) for tensors in by_device.values()], repr(switches)


def _adapter_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "base_layer") and hasattr(module, "merged")]


@contextlib.contextmanager
def _weights_of(model: Any) -> Iterator[dict[str, torch.Tensor]]:
    """Under transformers' names. PEFT's adapters are merged in meanwhile."""
    if not hasattr(model, "peft_config"):
        yield model.state_dict()
        return
    if not hasattr(model, "active_peft_config"):
        raise UnsupportedError("Adapters from transformers' add_adapter are not supported; use peft.get_peft_model.")
    if not hasattr(model.base_model, "merge_adapter"):
        kind = model.active_peft_config.peft_type.value
        raise UnsupportedError(
            f"A {kind} adapter cannot be merged into the weights; use LoRA, or TRL's own generation."
        )
    with _head_untied(model) if _adapters_untie(model) else contextlib.nullcontext(), _merged(model):
        named = model.get_base_model().state_dict().items()
        yield {name.replace(".base_layer", ""): tensor for name, tensor in named if model.prefix not in name}


@contextlib.contextmanager
def _merged(model: Any) -> Iterator[None]:
    """In this block, the base weights alone give the model's outputs."""
    states = {(layer.merged, layer.disable_adapters) for layer in _adapter_layers(model)}
    if states <= {(True, False), (False, True)}:  # the forward pass adds nothing to them either
        yield
        return
    if states != {(False, False)}:
        raise UnsupportedError(
            "The adapters are partly merged or partly disabled; call unmerge_adapter(), and enable all layers or none."
        )
    # Unmerging subtracts what merging added, and the rounding would move the frozen weights at every step.
    bases = [tensor for name, tensor in model.named_parameters() if ".base_layer." in name]
    originals = [tensor.data.to("cpu", copy=True) for tensor in bases]
    try:
        model.merge_adapter()
        yield
    finally:
        model.unmerge_adapter()
        for tensor, original in zip(bases, originals, strict=True):
            tensor.data.copy_(original)


def _adapters_untie(model: Any) -> bool:
    """Whether the embeddings and the head share a weight, but an adapter makes one of them differ from it."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return any(hasattr(end, "base_layer") for end in ends) and ends[0].weight is ends[1].weight


@contextlib.contextmanager
def _head_untied(model: Any) -> Iterator[None]:
    """Give the head a copy of the weight, or merging one end's adapter would change the other end too."""
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    shared = head.weight
    head.weight = torch.nn.Parameter(shared.detach().clone(), shared.requires_grad)
    try:
        yield
    finally:
        head.weight = shared
