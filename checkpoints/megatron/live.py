"""A Megatron model in the middle of training, read like a checkpoint.

Its inference model is our own model over the trainer's very Parameters and process groups: they share weights.
"""

import copy
import functools
import logging
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.options import Layout, Precision
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES, count_tokens
from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.lazy import zeros
from megaroll.checkpoints.megatron import live_architecture, live_custom_layers, live_gathers, native_vision
from megaroll.checkpoints.megatron import mtp as megatron_mtp
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.models import compat, foreign_code, weights
from megaroll.models.architecture import NativeVision, Vision
from megaroll.models.config import transformer_config
from megaroll.models.executors.tracing import is_identity, unknown_submodule
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.block import Block
from megaroll.models.layers.linear import HasMatrix
from megaroll.models.lora import trained
from megaroll.models.parallel import collectives
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.precision import set_precision
from megaroll.models.vision.model import model_class

logger = logging.getLogger(__name__)

_FSDP = re.compile("FSDP|FullySharded|DTensor")
_FP8 = re.compile("Float8|FP8|FP4|QuantizedTensor")
# The submodules that Megatron's forward pass calls. A trainer may hang others on its model, such as a loss.
_FORWARD_PARTS = ("embedding", "rotary_pos_emb", "decoder", "output_layer", "vision_model", "vision_projection")
_MTP_EMBEDDINGS = "mtp.word_embeddings.weight"
_NO_FSDP = "FSDP is not supported, as it keeps no whole parameters; use Megatron's DistributedDataParallel."
_NO_FP8 = "FP8 parameters are not supported; keep them in bfloat16 (turn fp8_param off)."

# By a trainer's first chunk. No value refers to it.
_inference_models: "weakref.WeakKeyDictionary[Any, LanguageModel]" = weakref.WeakKeyDictionary()
_precisions: "weakref.WeakKeyDictionary[Any, Precision]" = weakref.WeakKeyDictionary()
_vocab_sizes: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_mtp_layers: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # of the pipeline's last stage


class LiveModel:
    """A GPTModel, HybridModel or LLaVAModel with any spec: bare, wrapped, or this rank's pipeline chunks."""

    def __init__(self, model: Any) -> None:
        self.wrappers: list[Any] = []
        self.chunks: list[Any] = []
        self._llava: Any = None  # the first chunk, if it is one; `chunks` then holds the language models
        self._vision: Vision | NativeVision | None = None
        self._overrides: Mapping[str, Any] = {}  # those of the last `new_inference_model`
        for part in model if isinstance(model, list | tuple | torch.nn.ModuleList) and len(model) else [model]:
            while not _is_language_model(part) and isinstance(getattr(part, "module", None), torch.nn.Module):
                self.wrappers.append(part)
                part = getattr(part, "_orig_mod", part.module)  # torch.compile's `module` is that of what it wraps
            has_tower = hasattr(part, "vision_model") or native_vision.model_type_of(getattr(part, "config", None))
            if has_tower and isinstance(getattr(part, "language_model", None), compat.GPTModel):
                if self._llava is None:
                    self._llava = part
                part = part.language_model
            if not _is_language_model(part):
                raise UnsupportedError(
                    f"A {type(part).__name__} is no Megatron GPTModel, HybridModel or LLaVAModel; "
                    "pass one, or its chunks."
                )
            self.chunks.append(part)
        self.first = self.chunks[0]
        if self.own:
            self.own.architecture.require_text("a trainer's call")
        self.groups = self.first.pg_collection
        config = self.first.config
        if any(_is_a(_FSDP, part) for part in self.wrappers + self.chunks):
            raise UnsupportedError(_NO_FSDP)
        if max(config.context_parallel_size, collectives.size_of(getattr(self.groups, "cp", None))) > 1:
            raise UnsupportedError("Context parallelism is not supported; train with context_parallel_size=1.")
        if getattr(config, "fp8_param", False) or getattr(config, "fp4_param", False):
            raise UnsupportedError(_NO_FP8)
        if len(self.chunks) != (expected := config.virtual_pipeline_model_parallel_size or 1):
            raise InvalidInputError(f"This rank has {expected} pipeline chunks; pass a list of them all, in order.")

    @property
    def own(self) -> LanguageModel | None:
        """The model itself, if megaroll built it."""
        return self.first if isinstance(self.first, LanguageModel) else None

    @property
    def adapter(self) -> trained.TrainedAdapter | None:
        """The one that `rl.add_lora` gave it."""
        adapter = getattr(self.first, "lora", None)
        return adapter if isinstance(adapter, trained.TrainedAdapter) else None

    @property
    def _has_stages(self) -> bool:
        return not self.own and collectives.size_of(self.groups.pp) > 1

    @property
    def mtp_layers(self) -> int:
        if self.own:
            return self.own.architecture.mtp_layers
        return _mtp_layers.get(self.first) or len(getattr(getattr(self.chunks[-1], "mtp", None), "layers", ()))

    @property
    def mtp_embeddings(self) -> Tensor | None:
        """Under PP, the last stage's copy of the embeddings for its MTP layers, if they are not the output layer."""
        last = self.chunks[-1]
        is_apart = _has_embeddings_for_mtp(last) and not last.share_embeddings_and_output_weights
        return last.embedding.word_embeddings.weight if is_apart else None

    @functools.cached_property
    def gathered(self) -> dict[str, Any]:
        """The trainer's modules that hold a TP shard of a weight that ours have whole, by the path of that weight."""
        found = {}
        offset = 0
        for chunk in () if self.own else self.chunks:
            for name, module in live_gathers.find(chunk, collectives.size_of(self.groups.tp)):
                if path := _path(f"{name}.weight", offset):
                    found[path] = module
            offset += len(chunk.decoder.layers)
        return found

    def shards(self, inference_model: LanguageModel) -> list[weights.Shard]:
        """The trainer's Parameters and buffers behind `inference_model`, and the adapter's."""
        if self._llava is not None and native_vision.model_type_of(self.first.config) == "qwen2_5_vl":
            raise UnsupportedError(
                "The tower of Bridge's Qwen2.5-VL is transformers', whose Parameters are not ours; use Megatron's own "
                "functions to finalize and clip its gradients and to save it, or train rl.training_model."
            )
        shards = map(self._trainers_shard, weights.shards(inference_model))
        return [*shards, *(() if self.adapter is None else self.adapter.shards())]

    def for_trainer(self, values: Iterable[tuple[weights.Shard, Tensor]]) -> Iterator[tuple[weights.Shard, Tensor]]:
        """From new values of an inference model's shards to those of the trainer's Parameters."""
        for shard, value in values:
            theirs = self._trainers_shard(shard)
            rows = theirs.part.rows[0]
            yield theirs, value if theirs is shard else value[rows.start : rows.stop]

    def _trainers_shard(self, shard: weights.Shard) -> weights.Shard:
        module = self.gathered.get(shard.path)
        return shard if module is None else live_gathers.trainers_shard(shard, module, self.groups.tp)

    def vocab_size(self, given: int | None, tokenizer: Any = None) -> int:
        """The number of real tokens: as given, or as `attach`, the checkpoint or the tokenizer had it."""
        rows = self.own.architecture.padded_vocab_size if self.own else self.first.vocab_size
        if given is not None:
            return checks.integer("vocab_size", given, 1, rows)
        if self.own:
            return _vocab_sizes.get(self.first, self.own.architecture.vocab_size)
        if tokenizer is not None:
            return min(count_tokens(tokenizer), rows)
        if self.first not in _vocab_sizes:
            logger.warning("All %d rows of the embeddings count as tokens; pass vocab_size if some are padding.", rows)
        return _vocab_sizes.setdefault(self.first, rows)

    def freeze_tower(self) -> None:
        if self._llava is not None:
            self._llava.requires_grad_(False)

    def remember_vocab_size(self, vocab_size: int) -> None:
        _vocab_sizes[self.first] = vocab_size

    def precision(self, chosen: Precision) -> Precision:
        """That of an engine: `auto` is what the training pass computes in."""
        current = self.own.precision if self.own else _precisions.get(self.first, Precision())
        return replace(chosen, compute_dtype=current.compute_dtype) if chosen.compute_dtype == "auto" else chosen

    def follow(self, engines: Precision) -> None:
        """Let later training passes compute as an engine does, but for its quantization."""
        precision = _precisions[self.first] = Precision(engines.compute_dtype)
        if (differentiable := self.own or _inference_models.get(self.first)) is not None:
            set_precision(differentiable, precision)

    def tensors(self) -> dict[str, Tensor]:
        """This rank's parameters and buffers, under their paths in an inference model."""
        found = {}
        offset = 0
        has_adapter = self.adapter is not None
        for chunk in self.chunks:
            biased = chunk.config.moe_router_enable_expert_bias
            buffers = [item for item in chunk.named_buffers() if item[0].endswith(".expert_bias")] if biased else []
            for name, tensor in (*chunk.named_parameters(remove_duplicate=False), *buffers):
                if not (has_adapter and name.startswith("lora.")) and (path := _path(name, offset)):
                    _check_readable(name, tensor)
                    found[path] = tensor
            offset += len(chunk.decoder.layers)
        if _has_embeddings_for_mtp(last := self.chunks[-1]):
            # If they are tied, Megatron's logits come from this copy, and its output layer's own weight lies unused.
            path = "output_layer.weight" if last.share_embeddings_and_output_weights else _MTP_EMBEDDINGS
            found[path] = found.pop("embedding.word_embeddings.weight")
        found |= {path: live_gathers.whole_weight(module, self.groups.tp) for path, module in self.gathered.items()}
        for name, tensor in () if self._llava is None else self._llava.named_parameters():
            if not name.startswith("language_model.") and (path := _path(name, 0)):
                _check_readable(name, tensor)
                if not name.startswith("visual."):
                    found[path] = tensor
        if (visual := getattr(self._llava, "visual", None)) is not None:
            vision = live_architecture.of_vision(self._llava)
            assert isinstance(vision, NativeVision)
            found |= native_vision.of_their_tower(visual, vision, self.first.config.hidden_size, self.groups.tp)
        return found

    def share_ends(self, ranks: Ranks) -> None:
        """Before `new_inference_model`: the first stage has a tower, the last MTP layers. All ranks must call."""
        if self._has_stages and getattr(self.first.config, "mtp_num_layers", None):
            _mtp_layers[self.first] = max(ranks.exchange(ranks.world, self.mtp_layers))
        if self._llava is not None:
            with ranks.together(ranks.world):
                ours = live_architecture.of_vision(self._llava)
            self._vision = next(filter(None, ranks.exchange(ranks.world, ours)), None)

    def finish_gathers(self, as_forward: bool = False) -> bool:
        """Complete the parameters, if a distributed optimizer left their gather to the next forward pass, and then
        the `gathered` weights.

        Unless this stands for that pass, the optimizer's gather stays due: it may yet step before it.
        Returns whether there was any to complete.
        """
        found = False
        for wrapper in self.wrappers:
            if not getattr(getattr(wrapper, "ddp_config", None), "overlap_param_gather", False):
                continue
            for buckets in wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups:
                dispatched = buckets.param_gather_dispatched
                if buckets.param_gather_handle is not None or not dispatched:
                    with torch.no_grad():
                        buckets.start_param_sync(force_sync=True)
                    buckets.param_gather_dispatched = dispatched or as_forward
                    found = True
        if self.gathered:
            live_gathers.gather(self.gathered.values(), self.groups.tp)
        return found or bool(self.gathered)

    def new_inference_model(
        self,
        ranks: Ranks,
        vocab_size: int | None = None,
        overrides: Mapping[str, Any] | None = None,
        mtp_layers: int = 0,
    ) -> LanguageModel:
        """Our model on the trainer's process groups, with its very Parameters. It does not communicate.

        It has the trainer's first `mtp_layers`, or as many as there are.
        """
        self._overrides = overrides or {}
        if self.own:
            architecture = self.own.architecture
        else:
            architecture = live_architecture.of_language_model(self.chunks, self._overrides)
        vision = architecture.vision or self._vision
        architecture = replace(architecture, vocab_size=vocab_size or architecture.vocab_size, vision=vision)
        architecture = replace(architecture, mtp_layers=min(mtp_layers, self.mtp_layers))
        groups = copy.copy(self.groups)
        groups.embd = None
        tp, pp, ep = (collectives.size_of(getattr(groups, kind, None)) for kind in ("tp", "pp", "ep"))
        layout = Layout(tensor_parallel=tp, pipeline_parallel=pp, expert_parallel=ep)
        matrix = next(tensor for tensor in self.tensors().values() if tensor.ndim == 2)
        config = transformer_config(architecture, layout, self.own.config.params_dtype if self.own else matrix.dtype)
        layers = [[layer.layer_number - 1 for layer in chunk.decoder.layers] for chunk in self.chunks]
        end_tokens = self.own.end_tokens if self.own else ()
        inference_model = model_class(architecture)(
            architecture, config, groups, ranks, matrix.device, end_tokens, layers
        )
        if inference_model.mtp is not None and self.mtp_embeddings is not None:
            inference_model.mtp.add_embeddings(inference_model)
        set_precision(inference_model, self.precision(Precision()))
        inference_model.image_settings = self.own.image_settings if self.own else None
        self.bind(inference_model, list(weights.shards(inference_model)))
        return inference_model

    def bind(self, inference_model: LanguageModel, shards: list[weights.Shard]) -> None:
        """Point `inference_model`, of which these are the `shards`, at the tensors that the trainer has now."""
        vision = inference_model.architecture.vision
        tensors = {path: tensor for path, tensor in self.tensors().items() if not vision_names.is_unused(path, vision)}
        faults = [f"it has no {shard.path}" for shard in shards if shard.path not in tensors]
        unused = tensors.keys() - {shard.path for shard in shards}
        has_all_mtp = inference_model.architecture.mtp_layers == self.mtp_layers > 0
        faults += [f"{path} is unknown" for path in sorted(unused) if has_all_mtp or not path.startswith("mtp.")]
        faults += [
            f"{shard.path} is {list(tensor.shape)}, not {list(shard.tensor.shape)}"
            for shard in shards
            if (tensor := tensors.get(shard.path, shard.tensor)).shape != shard.tensor.shape
        ]
        if faults:
            raise UnsupportedError(
                f"The model is not the plain GPT that its config describes ({'; '.join(faults[:3])}). "
                "Build it with Megatron's local or Transformer Engine spec, or with rl.layer_spec."
            )
        self._check_submodules(inference_model)
        self._check_settings(inference_model)
        for shard in shards:
            if (tensor := tensors[shard.path]).device != inference_model.device:
                raise InvalidInputError(
                    f"{shard.path} is on {tensor.device}; move it back to {inference_model.device} first."
                )
            if shard.attribute in shard.module._parameters:  # `setattr` would refuse one that is made of Parameters
                shard.module._parameters[shard.attribute] = tensor
            elif tensor is not shard.tensor:
                setattr(shard.module, shard.attribute, tensor)
        trained.follow(inference_model, self.adapter)

    def _check_submodules(self, inference_model: LanguageModel) -> None:
        """Refuse a submodule of the trainer's layers that ours lack. One with parameters has been refused by those."""
        if self.own:
            self.own.check_submodules()
            return
        layers = (layer for chunk in self.chunks for layer in chunk.decoder.layers)
        for theirs, ours in zip(layers, inference_model.decoder.layers, strict=True):
            _check_layer(theirs, ours, f"decoder.layers.{ours.layer_number - 1}")
        if (tower := getattr(self._llava, "vision_model", None)) is not None:
            # Ours leaves out the layers after the one that gives the features.
            pairs = zip(tower.decoder.layers, inference_model.vision_model.decoder.layers, strict=False)
            for index, (theirs, ours) in enumerate(pairs):
                _check_layer(theirs, ours, f"vision_model.decoder.layers.{index}")

    def _check_settings(self, inference_model: LanguageModel) -> None:
        """Refuse settings that have changed since `inference_model` was built, or that differ from the config's."""
        architecture = inference_model.architecture
        if self.own and architecture.experts:  # of our own modules, only the routers read the config at each call
            for name in architecture.experts.megatron_settings():
                if getattr(self.own.config, name) != getattr(inference_model.config, name):
                    raise UnsupportedError(
                        f"The config's {name} was changed after rl.training_model; pass it in config_overrides."
                    )
        changed = self._changed_setting(inference_model)
        if self._llava is not None and live_architecture.of_vision(self._llava) not in (None, architecture.vision):
            raise UnsupportedError("The vision settings have changed since megaroll first read them; build it anew.")
        if changed:
            raise UnsupportedError(
                f"The model's settings have changed ({changed}); close this engine and attach again."
            )
        if self._overrides:  # the user has said where the config is wrong
            return
        layers = (layer for chunk in self.chunks for layer in chunk.decoder.layers)
        for theirs, ours in zip(layers, inference_model.decoder.layers, strict=True):
            path = f"decoder.layers.{ours.layer_number - 1}"
            live_architecture.check_copied_settings(theirs, ours, architecture, path)
        if (norm := inference_model.final_norm) is not None:
            decoder = self.chunks[-1].decoder
            final_norm = decoder.final_norm if compat.is_hybrid_model(self.first) else decoder.final_layernorm
            live_architecture.check_copied_settings(final_norm, norm, architecture, "decoder.final_layernorm")

    def _changed_setting(self, inference_model: LanguageModel) -> str | None:
        if self.own:
            return None
        now = live_architecture.of_language_model(self.chunks, self._overrides, warns=False)
        return live_architecture.changed_field(inference_model.architecture, now)

    def check_foreign_code(self, runs_own_modules: bool = False) -> None:
        """Refuse hooks, wrappers and overridden methods that could change the trainer's outputs and not ours.

        `runs_own_modules` is for the training pass of our own model, which calls the layers' modules, with their hooks.
        """
        for wrapper in self.wrappers:
            foreign_code.check_module(wrapper, "its wrapper")
        custom = live_custom_layers.find(self.first)
        trusted = (*foreign_code.MEGATRON_PACKAGES, *(custom.sources if custom else ()))
        for model in self.chunks if self._llava is None else [self._llava, *self.chunks]:
            foreign_code.check_module(model, "the model")
            if runs_own_modules:
                foreign_code.check_module(model.decoder, "decoder")
                continue
            for name, child in model.named_children():
                if name in _FORWARD_PARTS:
                    foreign_code.check_tree(child, name, trusted)
                elif name == "visual" and model is self._llava:
                    foreign_code.check_tree(child, name, (*foreign_code.MEGATRON_PACKAGES, "transformers."))

    def differentiable(self) -> LanguageModel:
        """A model that reads the trainer's Parameters at each call. All ranks must call, the first time."""
        if self.own:
            return self.own
        if (inference_model := _inference_models.get(self.first)) is not None:
            with inference_model.ranks.together(inference_model.ranks.ep_group):
                if self._changed_setting(inference_model):
                    self._vision = inference_model.architecture.vision
                    return self._new_differentiable(inference_model.ranks)
                self.bind(inference_model, list(weights.shards(inference_model)))
            return inference_model
        ranks = Ranks(beats=False)
        ranks.locate(self.groups)
        self.share_ends(ranks)
        with ranks.together(ranks.world):
            return self._new_differentiable(ranks)

    def with_mtp(self) -> LanguageModel:
        """`differentiable`, or if that lacks the trainer's MTP layers, a model to save and load them with."""
        inference_model = self.differentiable()
        if inference_model.architecture.mtp_layers == self.mtp_layers:
            return inference_model
        self._vision = inference_model.architecture.vision
        with inference_model.ranks.together(inference_model.ranks.world):
            return self.new_model_keeping_mtp(inference_model.ranks)

    def new_model_keeping_mtp(self, ranks: Ranks) -> LanguageModel:
        """`new_inference_model`, for a caller that only passes the MTP layers on."""
        try:
            return self.new_inference_model(ranks, mtp_layers=self.mtp_layers)
        except UnsupportedError as error:
            if not self.mtp_layers or self._has_stages:  # the other stages would not know to leave them out
                raise
            without = self.new_inference_model(ranks)
            logger.warning("The multi-token prediction layers are left out, as megaroll cannot read them. %s", error)
            return without

    def _new_differentiable(self, ranks: Ranks) -> LanguageModel:
        inference_model = _inference_models[self.first] = self.new_inference_model(ranks)
        if self.adapter is not None:
            self.adapter.apply_in(inference_model)
        parts = (part for chunk in (self._llava, *self.chunks) if chunk is not None for part in chunk.modules())
        configs = (getattr(part, "config", None) for part in parts)
        fused = any(getattr(config, "gradient_accumulation_fusion", False) for config in configs)
        for module in inference_model.modules():
            if isinstance(module, HasMatrix):
                module.gradient_accumulation_fusion = fused
        return inference_model


def _has_embeddings_for_mtp(chunk: Any) -> bool:
    return bool(getattr(chunk, "mtp_process", False)) and chunk.post_process and not chunk.pre_process


@functools.cache
def _path(name: str, first_layer: int) -> str | None:
    """Where an inference model has the trainer's tensor `name`, or None if it has no bearing on the outputs."""
    if name.endswith((".experts.weight1", ".experts.weight2")):
        raise UnsupportedError("The legacy GroupedMLP is not supported; use Transformer Engine's grouped experts.")
    named = {name: zeros((1,), torch.float32)}
    path = next(iter(megatron_names.normalize(named) or megatron_mtp.normalize(named)), None)
    return path and megatron_names.renumbered(path, megatron_names.LAYER, first_layer)


def _check_layer(theirs: torch.nn.Module, ours: torch.nn.Module, path: str) -> None:
    """Looks into the layer and its blocks. What lies inside a linear layer or a norm differs between specs."""
    for name, child in theirs.named_children():
        if is_identity(child) or name in ("cudagraph_manager", *getattr(ours, "extra_modules", ())):
            continue
        our_name = live_architecture.our_name(name, ours)
        counterpart = getattr(ours, our_name, None)
        if counterpart is None or is_identity(counterpart):
            raise unknown_submodule(f"{path}.{name}", child)
        if isinstance(counterpart, Block):
            _check_layer(child, getattr(ours, our_name), f"{path}.{name}")


def _is_language_model(module: object) -> bool:
    return isinstance(module, compat.GPTModel) or compat.is_hybrid_model(module)


def _check_readable(name: str, tensor: Tensor) -> None:
    if type(tensor) is not torch.nn.Parameter and _is_a(_FSDP, tensor):
        raise UnsupportedError(_NO_FSDP)
    if tensor.dtype.itemsize == 1 or (type(tensor) is not torch.nn.Parameter and _is_a(_FP8, tensor)):
        raise UnsupportedError(_NO_FP8)
    if tensor.dtype not in WEIGHT_DTYPES:
        raise UnsupportedError(f"{name} is {tensor.dtype}; use bfloat16, float16 or float32.")
    if not live_gathers.holds_values(tensor):
        raise InvalidInputError(f"{name} holds no values: it is offloaded, or no trainer's; bring it back first.")


def _is_a(pattern: re.Pattern[str], value: object) -> bool:
    """By name, as the classes live in packages that may be absent."""
    return any(pattern.search(kind.__name__) for kind in type(value).__mro__)
