"""Megatron-Bridge's own Qwen-VL bridges, providers and models on a CPU. Nothing of megaroll is imported here.

Megatron's local layers stand in for Transformer Engine's, and mocks for the modules that need Megatron-LM's trainer.
"""

import contextlib
import dataclasses
import enum
import importlib
import inspect
import os
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from safetensors.torch import load_file
from support import stock_hybrids

SOURCE = Path(os.environ.get("MEGAROLL_TRAINER_SOURCES") or Path(sys.prefix, "sources"), "megatron", "bridge")
_BRIDGES = {
    "qwen2_5_vl": "qwen25_vl_bridge.Qwen25VLBridge",
    "qwen3_vl": "qwen3_vl_bridge.Qwen3VLBridge",
    "qwen3_vl_moe": "qwen3_vl_bridge.Qwen3VLMoEBridge",
    "qwen3_5": "qwen35_vl_bridge.Qwen35VLBridge",
    "qwen3_5_moe": "qwen35_vl_bridge.Qwen35VLMoEBridge",
}
_ABSENT = (
    *("bridge.models.model_provider", "bridge.models.gpt.model_config", "bridge.models.conversion.peft_bridge"),
    *("bridge.models.hf_pretrained.causal_lm", "bridge.models.hf_pretrained.token_classification"),
    *("bridge.utils.vocab_utils", "bridge.utils.common_utils", "training.models.base"),
)
_ON_CPU = {
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "deterministic_mode": True,
    "gdn_kernel_backend": "torch",
    "transformer_impl": "local",
    "moe_token_dispatcher_type": "allgather",
    **dict.fromkeys(("moe_grouped_gemm", "moe_permute_fusion", "masked_softmax_fusion", "persist_layer_norm"), False),
}
_EXPERT = re.compile(r"(?<=local_experts\.)\d+")


class PackedAttention(torch.nn.Module):
    """The tower's, which only Transformer Engine has."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, mask, packed_seq_params, **_):
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        runs = zip(*(each.transpose(0, 1).split(lengths, 1) for each in (query, key, value)), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*run) for run in runs], 1).transpose(0, 1)


def _tower_spec():
    spec = get_vit_layer_with_local_spec()
    spec.submodules.self_attention.submodules.core_attention = PackedAttention
    spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = WrappedTorchNorm
    return spec


def _layer_spec(num_experts, qk_layernorm, **_):
    return get_gpt_layer_local_spec(num_experts, qk_layernorm=qk_layernorm, normalization="RMSNorm")


def _hybrid_spec(config, **_):
    mlp = "E" if config.num_moe_experts else "-"
    layers = [stock_hybrids._layer(config, "G" if mark else "*", mlp) for mark in config.linear_attention_freq]
    return TransformerBlockSubmodules(layers, stock_hybrids.Norm)


def _module(name):
    return importlib.import_module(f"megatron.bridge.models.{name}")


def _stand_ins():
    """Its packages without their `__init__`, which import every model."""
    modules = {}
    for path in SOURCE.rglob("__init__.py"):
        name = ".".join(("megatron.bridge", *path.parent.relative_to(SOURCE).parts))
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(path.parent)]
    absent = mock.MagicMock(
        ModelProviderMixin=type("Mixin", (), {"__class_getitem__": classmethod(lambda kind, _: kind)}),
        MegatronPeftBridge=type("Peft", (), {}),
        extract_expert_number_from_param=lambda name: int(_EXPERT.search(name)[0]),
    )
    return modules | {f"megatron.{name}": absent for name in _ABSENT}


@contextlib.contextmanager
def installed(**layout):
    sys.modules.update(_stand_ins())
    try:
        with (
            stock_hybrids.on_cpu(**layout),
            mock.patch("torch.cuda.nvtx"),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            model = vars(_module("qwen_vl.modelling_qwen3_vl.model"))
            model.update(TENorm=WrappedTorchNorm, get_vit_layer_with_transformer_engine_spec=_tower_spec)
            model.update(TEColumnParallelLinear=ColumnParallelLinear, TERowParallelLinear=RowParallelLinear)
            _module("qwen_vl.modelling_qwen3_vl.attention").TEDotProductAttention = PackedAttention
            for name in ("gpt_provider", "qwen_vl.qwen3_vl_provider"):
                _module(name).get_gpt_layer_with_transformer_engine_spec = _layer_spec
            hybrids = _module("qwen_vl.qwen35_vl_provider")
            hybrids.get_transformer_block_with_experimental_attention_variant_spec = _hybrid_spec
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith(("megatron.bridge", "megatron.training"))]:
            del sys.modules[name]


class Imported:
    """What Bridge makes of a Hugging Face folder, within `installed`."""

    def __init__(self, folder, **layout):
        config = transformers.AutoConfig.from_pretrained(folder)
        tensors = load_file(folder / "model.safetensors")
        file, name = _BRIDGES[config.model_type].split(".")
        bridge = getattr(_module(f"qwen_vl.{file}"), name)()
        state = SimpleNamespace(source=SimpleNamespace(get_all_keys=tensors.keys))
        bridge.hf_pretrained = SimpleNamespace(config=config, state=state)
        provider = bridge.provider_bridge(bridge.hf_pretrained)
        provider.mrope_section = config.text_config.rope_parameters["mrope_section"]  # Qwen2.5-VL's is a constant
        vars(provider).update(layout)
        self.fields = _as_saved(provider)  # as on a GPU
        vars(provider).update({name: value for name, value in _ON_CPU.items() if hasattr(provider, name)})
        provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        provider.finalize()
        self.model = provider.provide(pre_process=True, post_process=True).eval().requires_grad_()
        self.mappings = bridge.mapping_registry()
        self._load(tensors)

    def _load(self, tensors):
        config = self.model.config
        first = (config.num_moe_experts or 0) // config.expert_model_parallel_size
        first *= parallel_state.get_expert_model_parallel_rank()
        for path, parameter in self.model.named_parameters():
            mapping = self.mappings.megatron_to_hf_lookup(_EXPERT.sub(lambda found: str(first + int(found[0])), path))
            names = mapping.hf_param
            given = tensors[names] if isinstance(names, str) else {key: tensors[name] for key, name in names.items()}
            module = self.model.get_submodule(path.rpartition(".")[0])
            vars(module).setdefault("config", config)  # as Bridge's loader does
            parameter.copy_(mapping.hf_to_megatron(given, module))


def _as_saved(value):
    """In the form of Bridge's run_config.yaml."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        if isinstance(value, transformers.PreTrainedConfig):
            names += [name for name in vars(value) if not name.startswith("_")]
        return {"_target_": _path(type(value))} | {name: _as_saved(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _as_saved(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_saved, value))
    if isinstance(value, enum.Enum):
        return {"_target_": _path(type(value)), "_call_": True, "_args_": [value.value], "_name_": value.name}
    if isinstance(value, torch.dtype) or callable(value):
        return {"_target_": _path(value) if callable(value) else str(value), "_call_": False}
    return value


def _path(value):
    return f"{value.__module__}.{value.__qualname__}"


def log_probs(model, prompt, continuation, pixels):
    ids = torch.tensor([prompt + continuation])
    postprocess = model.language_model._postprocess
    known = inspect.signature(postprocess).parameters

    def with_known_arguments(**given):  # Bridge is written for a later megatron-core than the oldest that we support
        return postprocess(**{name: value for name, value in given.items() if name in known})

    with mock.patch.object(model.language_model, "_postprocess", with_known_arguments):
        logits = model(input_ids=ids, runtime_gather_output=True, **pixels)[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
