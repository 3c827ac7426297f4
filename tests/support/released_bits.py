"""The models and requests of test_released_bits.py. It calls only public names, so that the release can run it too."""

import hashlib
import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from support import lora, stock_llava, stock_megatron, tiny_hf, tiny_speech, tiny_vlm
from support.stock_megatron import GPT_ARGS, LLAMA_ARGS, MOE_ARGS

import megaroll
from megaroll import LoRARequest, SamplingParams, SpeechParams, VoiceReference, rl

SMALL = {"max_batch_tokens": 24, "kv_cache_tokens": 1024}  # so that prompts run in chunks
TEMPERATURE = 0.7
SAMPLING = [
    {"temperature": 0, "top_logprobs": 2},
    {"temperature": TEMPERATURE, "n": 2, "logprobs_mode": "scaled", "prompt_logprobs": True},
    {"top_k": 9, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3, "logprobs_mode": "sampled"},
]
_SIGMOID = MOE_ARGS | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_GROUPS = {"moe_router_topk": 4, "moe_router_num_groups": 4, "moe_router_group_topk": 2}
_YARN = {
    "position_embedding_type": "yarn",
    "rotary_scaling_factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "yarn_original_max_position_embeddings": 16,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
}
_CLAMPED = {"swiglu": False, "quick_geglu": True, "activation_func_clamp_value": 0.5, "glu_linear_offset": 1.0}
MEGATRON = {
    "dense": LLAMA_ARGS,
    "gpt": GPT_ARGS,
    "gpt with tanh gelu and qk norm": GPT_ARGS | {"bias_gelu_fusion": True, "qk_layernorm": True},
    "squared relu, no positions": GPT_ARGS | {"squared_relu": True, "position_embedding_type": "none"},
    "clamped quick geglu": LLAMA_ARGS | _CLAMPED | {"add_bias_linear": True},
    "qk norm, one group": LLAMA_ARGS | {"qk_layernorm": True, "num_query_groups": 1, "add_qkv_bias": True},
    "qk l2 norm, softmax scale": LLAMA_ARGS | {"qk_l2_norm": True, "softmax_scale": 0.5},
    "windows, sinks": LLAMA_ARGS | {"window_size": (4, 0), "window_attn_skip_freq": 2, "softmax_type": "learnable"},
    "off by one, layers without rope": LLAMA_ARGS | {"softmax_type": "off-by-one", "no_rope_freq": 2},
    "partial interleaved rope": LLAMA_ARGS | {"rotary_interleaved": True, "rotary_percent": 0.5, "rotary_base": 500},
    "interpolated rope": LLAMA_ARGS | {"rotary_seq_len_interpolation_factor": 2},
    "llama 3 rope": LLAMA_ARGS | {"use_rope_scaling": True, "rope_scaling_factor": 32.0},
    "yarn": LLAMA_ARGS | _YARN,
    "experts with biases": MOE_ARGS | {"add_bias_linear": True, "moe_router_pre_softmax": True},
    "shared expert": MOE_ARGS | {"moe_shared_expert_intermediate_size": 24, "moe_shared_expert_gate": True},
    "sigmoid groups": _SIGMOID | _GROUPS | {"moe_router_topk_scaling_factor": 2.5, "moe_layer_freq": [0, 1]},
    "sinkhorn": MOE_ARGS | {"moe_router_load_balancing_type": "sinkhorn"},
}
ADAPTERS = {
    "llama": [{}, {"r": 8, "target_modules": ["k_proj", "up_proj", "embed_tokens", "lm_head"]}],
    "gpt2": [{"target_modules": ["c_attn", "c_proj", "c_fc"]}, {"target_modules": ["c_attn"], "use_rslora": True}],
}
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe")  # those of the release
# Each model's kind and name, with the dtype that it is loaded in.
CASES = [
    *(("huggingface", family, dtype) for family in FAMILIES for dtype in ("float32", "bfloat16")),
    ("huggingface", "llama", "float16"),
    *(("megatron", name, "float32") for name in MEGATRON),
    *(("megatron", name, "bfloat16") for name in ("gpt", "windows, sinks", "shared expert")),
    *(("adapters", family, dtype) for family in ADAPTERS for dtype in ("float32", "bfloat16")),
    *(("huggingface vlm", name, "float32") for name in ("idefics3", "clip", "siglip")),
    ("huggingface vlm", "idefics3", "bfloat16"),
    *(("megatron llava", name, "float32") for name in stock_llava.ARGS),  # "clip" has learned positions
    ("speech", "fish", "bfloat16"),
]


def integers(key, count, limit):
    """`count` numbers below `limit` that depend on `key` alone, whatever the versions of torch and numpy."""
    stream = hashlib.shake_128(key.encode()).digest(2 * count)
    return np.frombuffer(stream, "<u2").astype(np.int64) % limit


def uniform(key, shape):
    """In [-1, 1), each exact in float32 and few of them in bfloat16."""
    steps = integers(key, int(np.prod(shape)), 2**16) - 2**15
    return torch.from_numpy((steps / 2**15).astype(np.float32)).view(tuple(shape))


def stable_weight(name, like):
    # Versions of transformers nest a model's parts differently, so only the end of a name counts.
    ending = re.search(r"(layers|h)\.\d+\..*|[^.]+(\.[^.]+)?$", name.removesuffix(".weight"))[0]
    ending = re.sub(r"^(model|vision_model|transformer)\.", "", ending)
    is_gain = like.ndim == 1 and name.endswith("weight")
    values = uniform(f"{'vision' in name} {ending}", like.shape) / 4 + float(is_gain)
    return values.to(like.dtype)


def _rewrite(path):
    tensors = {
        name: stable_weight(name, tensor) for name, tensor in load_file(path).items() if "base_layer" not in name
    }
    save_file(tensors, path, metadata={"format": "pt"})


def _save_stock(model, args, folder):
    for name, tensor in stock_megatron.weights(model).items():
        is_tied = name.endswith("output_layer.weight") and not args["untie_embeddings_and_output_weights"]
        if not is_tied:
            tensor.copy_(stable_weight(name, tensor))
    stock_megatron.save_dist(model, args, folder)


def save_models(root):
    """Each at `root / kind / name`. transformers, peft and stock Megatron lay them out; the values are ours."""
    for family in FAMILIES:
        _rewrite(tiny_hf.save_tiny(family, root / "huggingface" / family) / "model.safetensors")
    for family, configs in ADAPTERS.items():
        for number, config in enumerate(configs, 1):
            folder = root / "adapters" / family / str(number)
            lora.save_peft(root / "huggingface" / family, folder, **config)
            _rewrite(folder / "adapter_model.safetensors")
    for name in ("idefics3", "clip", "siglip"):
        _rewrite(tiny_vlm.save_tiny_vlm(name, root / "huggingface vlm" / name) / "model.safetensors")
    _rewrite(tiny_speech.save_tiny_speech(root / "speech" / "fish") / "model.safetensors")
    with stock_megatron.on_cpu():
        for name, args in MEGATRON.items():
            _save_stock(stock_megatron.build(args), args, root / "megatron" / name)
        for name, args in stock_llava.ARGS.items():
            _save_stock(stock_llava.build(name), args, root / "megatron llava" / name)
    return root


def digest(values):
    """JSON spells a float exactly."""
    return hashlib.sha256(json.dumps(values, allow_nan=False).encode()).hexdigest()[:10]


def _tokens(key, count):
    return integers(key, count, 120).tolist()


PROMPTS = [_tokens("first", 1), _tokens("second", 37), _tokens("second", 20) + _tokens("third", 9)]
CONTINUATIONS = [_tokens(f"continuation {length}", length) for length in (7, 1, 18)]


def _generated(results):
    assert [result.error for result in results] == [None] * len(results)
    names = ("generated_tokens", "generated_log_probs", "prompt_log_probs", "generated_top_logprobs")
    return digest([[getattr(result, name) for name in names] for result in results])


def _params(loras=(None, None, None)):
    return [
        SamplingParams(seed=seed, max_tokens=6, ignore_eos=True, lora=adapter, **fields)
        for seed, (fields, adapter) in enumerate(zip(SAMPLING, loras, strict=True))
    ]


def _trainer(source, prompts, images=None, **options):
    model = rl.training_model(source, **options)
    values = rl.log_probs(model, prompts, CONTINUATIONS, temperature=TEMPERATURE, images=images)
    found = {"rl.log_probs": digest([each.tolist() for each in values])}
    if images is None and "pipeline_parallel" not in options:  # which needs Megatron's schedule around the model
        input_ids = torch.tensor([PROMPTS[1][:19], PROMPTS[1][18:]])
        logits = model(input_ids, torch.arange(19).expand(2, -1), runtime_gather_output=True)
        found["forward"] = digest(logits[..., :120].tolist())
    return found


def _text(source, **options):
    with megaroll.load(source, **SMALL | options) as engine:
        found = {
            "generate": _generated(engine.generate(PROMPTS, sampling_params=_params())),
            "score": _generated(engine.score(PROMPTS, CONTINUATIONS, temperature=TEMPERATURE)),
        }
    return found | _trainer(source, PROMPTS, **options)


def _adapters(source, folder, **options):
    loras = [None, *(LoRARequest(f"adapter {number}", number, folder / str(number)) for number in (1, 2))]
    with megaroll.load(source, max_loras=2, **SMALL | options) as engine:
        return {
            "generate": _generated(engine.generate(PROMPTS, sampling_params=_params(loras))),
            "score": _generated(engine.score(PROMPTS, CONTINUATIONS, lora=loras[::-1])),
        }


def _images(source, size, **options):
    """The tiles are given as tensors: the bits of resizing are Pillow's or torch's, not ours."""
    prompts = [[5, -200, 7, 8], [-200, 3, -200, 4], [9, 10, 11]]
    images = [
        {"pixel_values": uniform("one image", (1, 3, size, size))},
        {"pixel_values": uniform("two images", (3, 3, size, size)), "num_tiles": torch.tensor([2, 1])},
        [],
    ]
    with megaroll.load(source, **SMALL | options) as engine:
        found = {
            "generate": _generated(engine.generate(prompts, images, _params())),
            "score": _generated(engine.score(prompts, CONTINUATIONS, images=images)),
        }
    return found | _trainer(source, prompts, images, **options)


def _speech(source, **options):
    """Not the audio: the codec runs on torch's convolutions."""
    voice = VoiceReference("A sample.", codes=integers("voice", 10 * 21, tiny_speech.CODES).reshape(10, 21))
    params = [SpeechParams(seed=0, max_frames=7), SpeechParams(seed=1, max_frames=5, temperature=1.1, top_k=6)]
    with megaroll.load(source, **SMALL | options) as engine:
        results = engine.generate(["One.", "Two, two."], references=[None, voice], sampling_params=params)
    assert all(result.error is None and result.frames for result in results)
    return {"frames": digest([[result.frames, result.frame_log_probs] for result in results])}


def digests(root, case, layout=None):
    kind, name, dtype = case
    source, options = root / kind / name, {"dtype": dtype} | (layout or {})
    if kind == "adapters":
        return _adapters(root / "huggingface" / name, source, **options)
    if kind == "huggingface vlm":
        return _images(source, 18 if name == "siglip" else 16, **options)
    if kind == "megatron llava":
        return _images(source, 16, config_overrides=stock_llava.OVERRIDES[name], **options)
    return _speech(source, **options) if kind == "speech" else _text(source, **options)
