"""Stock megatron-core's LLaVAModel on a CPU, as the reference. Use it within `stock_megatron.on_cpu`."""

import copy
import dataclasses
import functools
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.activations import fast_gelu
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.multimodal import llava_model
from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_local_spec
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from PIL import Image
from support import stock_megatron

_SHARED = {"img_h": 16, "img_w": 16, "patch_dim": 4, "hidden_dropout": 0.0, "attention_dropout": 0.0}
_SHARED |= {"untie_embeddings_and_output_weights": True}
# The arguments of Megatron-LM's two scripts.
ARGS = {
    # pretrain_vlm.py: the tower and the projector take the language model's settings.
    "clip": stock_megatron.GPT_ARGS | _SHARED | {"encoder_num_layers": 2, "disable_vision_class_token": False},
    # examples/multimodal: they are set in code.
    "siglip": stock_megatron.LLAMA_ARGS
    | _SHARED
    | {"language_model_type": "mistral_7b", "vision_model_type": "siglip", "pixel_shuffle": True},
}
OVERRIDES = {"clip": None, "siglip": {"vision_num_attention_heads": 2}}  # no published tower is this small
_STATISTICS = {
    "clip": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
    "siglip": (0.5, 0.5),
}
_SIGLIP = {
    "hidden_size": 24,
    "ffn_hidden_size": 40,
    "num_attention_heads": 2,
    "num_query_groups": 2,
    "kv_channels": 12,
    "add_bias_linear": True,
    "gated_linear_unit": False,
    "activation_func": fast_gelu,
    "normalization": "LayerNorm",
    "layernorm_epsilon": 1e-6,
}


def build(kind, seed=0, causal=False, **layout):
    args = ARGS[kind] | layout
    language = stock_megatron._config(args)
    tower = dataclasses.replace(language, pipeline_model_parallel_size=1, **_SIGLIP if kind == "siglip" else {})
    tower.vision_model_type, projector = kind, copy.copy(language)
    if kind == "siglip":
        projector = dataclasses.replace(language, gated_linear_unit=False, activation_func=F.gelu, ffn_hidden_size=56)
    tower_spec = get_vit_layer_with_local_spec()
    mask = AttnMaskType.causal if causal else AttnMaskType.no_mask
    tower_spec.submodules.self_attention.params["attn_mask_type"] = mask
    norms = {"ln_pre_impl": WrappedTorchNorm, "ln_post_impl": WrappedTorchNorm}  # the fallback takes other arguments
    with mock.patch.object(llava_model, "CLIPViTModel", functools.partial(llava_model.CLIPViTModel, **norms)):
        model = llava_model.LLaVAModel(
            language_transformer_config=language,
            language_transformer_layer_spec=get_gpt_layer_local_spec(normalization=language.normalization),
            language_vocab_size=args["padded_vocab_size"],
            language_max_sequence_length=args["max_position_embeddings"],
            vision_transformer_config=tower,
            vision_transformer_layer_spec=tower_spec,
            drop_vision_class_token=args.get("disable_vision_class_token", False),
            vision_projection_config=projector,
            vision_projection_layer_spec=MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear),
            language_position_embedding_type=args["position_embedding_type"],
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            add_encoder=parallel_state.is_pipeline_first_stage(),
            pixel_shuffle=args.get("pixel_shuffle", False),
            **{name: args[name] for name in ("img_h", "img_w", "patch_dim")},
        )
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in stock_megatron.weights(model).items():
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.2, generator=generator)
    return model.eval()


def pixels(kind, images):
    """As examples/multimodal prepares them."""
    mean, deviation = _STATISTICS[kind]
    resized = np.array([np.asarray(image.resize((16, 16), Image.Resampling.BICUBIC)) for image in images])
    return torch.tensor((resized.reshape(-1, 16, 16, 3) / 255 - mean) / deviation).float().permute(0, 3, 1, 2)


def log_probs(model, kind, prompt, images, continuation):
    """[continuation, vocabulary]. The prompt has -200 for each image."""
    tokens = torch.tensor([prompt + continuation])
    logits, _ = model(pixels(kind, images), tokens, torch.arange(tokens.shape[1])[None], None)
    return logits[0, -len(continuation) - 1 : -1].log_softmax(-1)
