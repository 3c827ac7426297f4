"""Megatron-Bridge's own Qwen-VL models on a CPU, from their source in ../shared. Nothing of megaroll is imported here.

Megatron's local layers stand in for Transformer Engine's, and a config with a provider's name and fields for Bridge's.
"""

import contextlib
import dataclasses
import importlib
import inspect
import sys
from types import ModuleType
from unittest import mock

import torch
import torch.nn.functional as F
import yaml
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from support import stock_megatron, tiny_qwen_vl
from support.paths import SHARED

SOURCE = SHARED / "upstream" / "bridge-qwen-vl"
_QWEN3 = "megatron.bridge.models.qwen_vl.modelling_qwen3_vl"
_ABSENT = ("models.gpt_provider", "utils.cuda_graph", "utils.vocab_utils", "utils.common_utils")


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


@contextlib.contextmanager
def installed(**layout):
    package = ModuleType("megatron.bridge")
    package.__path__ = [str(SOURCE)]
    modules = {"megatron.bridge": package} | {f"megatron.bridge.{name}": mock.MagicMock() for name in _ABSENT}
    sys.modules.update(modules)
    try:
        with (
            stock_megatron.on_cpu(**layout),
            mock.patch("torch.cuda.nvtx"),
            mock.patch.object(sys, "dont_write_bytecode", True),
        ):
            model = importlib.import_module(f"{_QWEN3}.model")
            vars(model).update(TENorm=WrappedTorchNorm, get_vit_layer_with_transformer_engine_spec=_tower_spec)
            vars(model).update(TEColumnParallelLinear=ColumnParallelLinear, TERowParallelLinear=RowParallelLinear)
            vars(sys.modules[f"{_QWEN3}.attention"]).update(TEDotProductAttention=PackedAttention)
            yield
    finally:
        for name in [name for name in sys.modules if name.startswith("megatron.bridge")]:
            del sys.modules[name]


def _provider(kind, layout):
    theirs = tiny_qwen_vl.config_of(kind)
    text = theirs.text_config
    base = importlib.import_module(f"{_QWEN3}.transformer_config").Qwen3VLTransformerConfig
    name = "Qwen25VLModelProvider" if kind == "qwen2_5_vl" else "Qwen3VLModelProvider"
    config = type(name, (base,), {})(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=text.num_attention_heads,
        num_query_groups=text.num_key_value_heads,
        normalization="RMSNorm",
        activation_func=F.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        add_qkv_bias=kind == "qwen2_5_vl",
        qk_layernorm=kind != "qwen2_5_vl",
        vocab_size=text.vocab_size,
        rotary_base=100,
        mrope_section=text.rope_parameters["mrope_section"],
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        **layout,
    )
    vars(config).update(tiny_qwen_vl.TOKENS, vision_config=theirs.vision_config, position_embedding_type="mrope")
    config.seq_length, config.return_dict = 1024, True
    return config


def build(kind, seed=0, **layout):
    """Within `installed`. Its weights are random, and equal on all ranks."""
    config = _provider(kind, layout)
    spec = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    if kind == "qwen2_5_vl":
        positions = {"position_embedding_type": "mrope", "rotary_base": config.rotary_base}
        config.provide_language_model = lambda **stage: GPTModel(
            config, spec, config.vocab_size, 1024, **positions, **stage
        )
        model = importlib.import_module("megatron.bridge.models.qwen_vl.modeling_qwen25_vl").Qwen25VLModel(config)
        del config.provide_language_model
    else:
        model = importlib.import_module(f"{_QWEN3}.model").Qwen3VLModel(config, spec, config.vision_config)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.15, generator=generator)
    return model.eval()


def save(model, run):
    """As Bridge lays an iteration out."""
    config, folder = model.config, stock_megatron.start_iteration(run, 1)
    dist_checkpointing.save(stock_megatron.sharded(model), str(folder))
    fields = {name: value for name, value in vars(config).items() if isinstance(value, int | float | str | list | None)}
    fields |= {"_target_": f"megatron.bridge.models.qwen_vl.{type(config).__name__}"}
    fields |= {"activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"}}
    fields["vision_config"] = {"_target_": "transformers.AnyConfig", **dataclasses.asdict(config.vision_config)}
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": fields, "tokenizer": {}}))
    return folder


def log_probs(model, prompt, continuation, pixels):
    ids = torch.tensor([prompt + continuation])
    postprocess = model.language_model._postprocess
    known = inspect.signature(postprocess).parameters

    def with_known_arguments(**given):  # Bridge is written for a later megatron-core than the oldest that we support
        return postprocess(**{name: value for name, value in given.items() if name in known})

    with mock.patch.object(model.language_model, "_postprocess", with_known_arguments):
        logits = model(input_ids=ids, runtime_gather_output=True, **pixels)[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0]
