"""Stock megatron-core's gated delta net, Mamba mixer and HybridModel on a CPU. Nothing of megaroll is imported here.

They call CUDA packages for a few functions. transformers' torch versions stand in for those, or lines of torch.
"""

import contextlib
import copy
import importlib
import importlib.util
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm import gated_delta_net, mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from support import stock_megatron as stock
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import l2norm

HAS_HYBRID_MODEL = importlib.util.find_spec("megatron.core.models.hybrid") is not None
PATTERN = "hybrid_layer_pattern" if HAS_HYBRID_MODEL else "hybrid_override_pattern"


class Norm(torch.nn.Module):
    """Megatron's torch norm refuses to be zero-centred."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.eps, self.offset = eps, float(config.layernorm_zero_centered_gamma)
        self.weight = torch.nn.Parameter(torch.ones(hidden_size))

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight + self.offset, self.eps)


class GroupNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(size))

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group_size))
        return F.rms_norm(groups, groups.shape[-1:], eps=self.eps).flatten(-2) * self.weight

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        return make_sharded_tensors_for_checkpoint(self.state_dict(keep_vars=True), prefix, {"weight": 0}, ())


class Duplicated(torch.nn.Linear):
    def __init__(self, inputs, outputs, **_):
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x):
        return super().forward(x), None


# `attach` refuses a module whose code it does not know.
for _kind in (Norm, GroupNorm, Duplicated):
    _kind._megaroll_preserves_outputs = True


def _mamba_kernel(projected, weight, bias, dt_bias, rates, D, headdim, ngroups, **_):
    heads = len(rates)
    gates, convolved, steps = projected.split([heads * headdim, len(weight), heads], -1)
    padded = F.pad(convolved.transpose(1, 2), (weight.shape[1] - 1, 0))
    convolved = F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).transpose(1, 2)
    x, both = convolved.tensor_split([heads * headdim], -1)
    b, c = both.unflatten(-1, (2, ngroups, -1)).unbind(-3)
    out = mamba2_chunk_scan(x.unflatten(-1, (heads, -1)), steps, rates, b, c, 8, D, dt_bias, dt_softplus=True)
    return out.flatten(-2) * F.silu(gates)


@contextlib.contextmanager
def on_cpu(**layout):
    patches = {
        getattr(gated_delta_net, "common", gated_delta_net): {"HAVE_FLA": True, "l2norm": l2norm},
        mamba_mixer: {
            "HAVE_MAMBA_SSM": True,
            "ExtendedRMSNorm": GroupNorm,
            "mamba_split_conv1d_scan_combined": _mamba_kernel,
            "get_cuda_rng_tracker": mock.MagicMock(),
        },
        moe_layer: {"HAVE_TE": True, "TELinear": Duplicated},
        importlib.import_module("megatron.core.ssm.mamba_block"): {"TENorm": Norm},
    }
    with stock.on_cpu(**layout), contextlib.ExitStack() as stack:
        for module, values in patches.items():
            stack.enter_context(mock.patch.multiple(module, create=True, **values))
        yield


def build(args, seed=0):
    """This rank's part of the model that Megatron-LM builds from `args`, with random weights."""
    pattern = args.get("hybrid_layer_pattern") or args.get("hybrid_override_pattern")
    config = stock._config(args | {"deterministic_mode": True, "gdn_kernel_backend": "torch"})
    common = {
        "vocab_size": args["padded_vocab_size"],
        "max_sequence_length": args["max_position_embeddings"],
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "position_embedding_type": args["position_embedding_type"],
        "rotary_base": args.get("rotary_base", 10000),
        "rotary_percent": args.get("rotary_percent", 1.0),
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    if pattern:
        model = _hybrid_model(config, **{PATTERN: pattern}, **common)
    else:
        marks, layers = args["linear_attention_freq"], range(config.num_layers)
        marks = [(layer + 1) % marks for layer in layers] if isinstance(marks, int) else marks
        ours = marks[get_transformer_layer_offset(config) :][: get_num_layers_to_build(config)]
        specs = [_layer(config, "G" if mark else "*", "E" if config.num_moe_experts else "-") for mark in ours]
        model = GPTModel(config, TransformerBlockSubmodules(specs, Norm), **common)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in stock.weights(model).items():
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.2, generator=generator)
    return model.eval()


def logits(folder, tokens):
    """Of an iteration that holds its arguments, loaded by Megatron itself."""
    args = vars(torch.load(folder / "common.pt", weights_only=False)["args"])
    with on_cpu():
        model = build(args)
        stock.load_dist(model, folder)
        return stock.log_probs(model, tokens)


def _layer(config, mixer=None, mlp=None):
    """The stored keys are those of Transformer Engine's spec, which fuses each norm into the next layer."""
    experts = config.num_moe_experts if mlp == "E" else None
    local = get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm).submodules
    layer = TransformerLayerSubmodules()
    if mixer == "G":
        parts = gated_delta_net.GatedDeltaNetSubmodules(ColumnParallelLinear, Norm, RowParallelLinear)
        layer.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)
    elif mixer:
        layer.self_attention = copy.deepcopy(local.self_attention)
        if config.qk_layernorm:
            layer.self_attention.submodules.q_layernorm = layer.self_attention.submodules.k_layernorm = Norm
    if mixer:
        layer.input_layernorm, layer.self_attn_bda = Norm, get_bias_dropout_add
        linear = "in_proj" if mixer == "G" else "linear_qkv"
        layer.sharded_state_dict_keys_map["input_layernorm."] = f"self_attention.{linear}.layer_norm_"
    if mlp:
        layer.pre_mlp_layernorm, layer.mlp, layer.mlp_bda = Norm, local.mlp, get_bias_dropout_add
    if mlp == "-":
        layer.sharded_state_dict_keys_map["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    return ModuleSpec(TransformerLayer, submodules=layer)


def _hybrid_model(config, **more):
    linears = mamba_mixer.MambaMixerSubmodules(in_proj=ColumnParallelLinear, out_proj=RowParallelLinear)
    mamba = MambaLayerSubmodules(
        norm=Norm,
        mixer=ModuleSpec(mamba_mixer.MambaMixer, submodules=linears),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    layers = {
        "mamba_layer": ModuleSpec(MambaLayer, submodules=mamba),
        "attention_layer": _layer(config, mixer="*"),
        "mlp_layer": _layer(config, mlp="-"),
        "moe_layer": _layer(config, mlp="E"),
    }
    if HAS_HYBRID_MODEL:
        from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        submodules = HybridStackSubmodules(**layers, gdn_layer=_layer(config, mixer="G"), final_norm=Norm)
        return HybridModel(config, ModuleSpec(HybridStack, submodules=submodules), **more)
    from megatron.core.models.mamba import MambaModel
    from megatron.core.ssm.mamba_block import MambaStack, MambaStackSubmodules

    return MambaModel(config, ModuleSpec(MambaStack, submodules=MambaStackSubmodules(**layers)), **more)
