"""Stock megatron-core on a CPU, as the reference: its GPTModel, and its own saving and loading.

A model is described by Megatron-LM's arguments. Nothing of megaroll is imported here.
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import queue
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import (
    MLATransformerConfig,
    TransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils
from torch.overrides import TorchFunctionMode

VOCAB_SIZE = 128
FIELDS = {field.name for field in dataclasses.fields(TransformerConfig)}
LLAMA_ARGS = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "kv_channels": 16,
    "padded_vocab_size": VOCAB_SIZE,
    "vocab_size": VOCAB_SIZE,
    "tokenizer_type": "NullTokenizer",
    "null_tokenizer_eod_id": None,
    "max_position_embeddings": 64,
    "untie_embeddings_and_output_weights": True,
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "swiglu": True,
    "add_bias_linear": False,
    "bias_swiglu_fusion": False,
    "bias_gelu_fusion": False,
}
GPT_ARGS = LLAMA_ARGS | {
    "group_query_attention": False,
    "num_query_groups": 1,  # what Megatron-LM saves without groups
    "untie_embeddings_and_output_weights": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "swiglu": False,
    "add_bias_linear": True,
}
MOE_ARGS = LLAMA_ARGS | {"num_experts": 8, "moe_router_topk": 2, "moe_ffn_hidden_size": 16}
LATENT_ARGS = LLAMA_ARGS | {
    "multi_latent_attention": True,
    "group_query_attention": False,
    "qk_layernorm": True,
    "q_lora_rank": 12,
    "kv_lora_rank": 20,
    "qk_head_dim": 10,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 6,
    "rotary_scaling_factor": 40.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}


class _OnCpu(TorchFunctionMode):
    """Sends to the CPU what Megatron puts on "cuda" by name."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.device:
            return torch.device("cpu") if args and args[0] == "cuda" else function(*args, **kwargs)
        if function is torch.Tensor.cuda:
            return args[0]
        if str(kwargs.get("device")).startswith(("cuda", "0")):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def _writing_in_threads():
    """0.16 writes its files in forked processes, which need psutil and are not safe beside torch's threads."""
    name = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    writer = importlib.util.find_spec(name) and importlib.import_module(name)
    if not hasattr(getattr(writer, "FileSystemWriterAsync", None), "write_preloaded_data_multiproc"):
        return contextlib.nullcontext()
    context = SimpleNamespace(Queue=queue.Queue, JoinableQueue=queue.Queue, Process=threading.Thread)
    context.Manager = lambda: context
    return mock.patch.multiple(writer, mp=SimpleNamespace(get_context=lambda _: context), _process_memory=lambda: 0)


def _rope_cache_with_a_device_number():
    """0.21 makes its key with `torch.device("cuda", current_device())`, which takes only a number."""
    if not (method := getattr(RotaryEmbedding, "_get_cached_emb", None)):
        return contextlib.nullcontext()
    return mock.patch.object(RotaryEmbedding, "_get_cached_emb", mock.patch("torch.cuda.current_device", int)(method))


def _latent_attention_without_transformer_engine():
    """Megatron's own attention takes no sizes of keys and values, and its module assumes Transformer Engine."""
    plain = DotProductAttention.__init__

    def with_sizes(self, *args, k_channels=None, v_channels=None, **kwargs):
        plain(self, *args, **kwargs)
        if v_channels is not None:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    absent = {"HAVE_TE": False, "QuantizedTensor": type("Absent", (), {})}
    return mock.patch.object(DotProductAttention, "__init__", with_sizes), mock.patch.multiple(
        multi_latent_attention, create=True, **absent
    )


@contextlib.contextmanager
def on_cpu(**layout):
    """Megatron's process groups and stand-ins for its CUDA calls. All is undone afterwards."""
    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            stack.callback(dist.destroy_process_group)
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **layout)
        stack.callback(parallel_state.destroy_model_parallel)
        for patch in (
            mock.patch("torch.cuda.current_device", lambda: "cpu"),
            mock.patch("torch.cuda.synchronize"),
            mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
            _writing_in_threads(),
            _rope_cache_with_a_device_number(),
            *_latent_attention_without_transformer_engine(),
            mock.patch.object(tensor_parallel, "get_cuda_rng_tracker", mock.MagicMock()),
            mock.patch.object(moe_utils, "te_general_gemm", None, create=True),
            # 0.21 compares with classes that are mocks without Transformer Engine.
            mock.patch.object(
                multi_token_prediction, "is_inference_column_parallel_linear", lambda _: False, create=True
            ),
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            _OnCpu(),
        ):
            stack.enter_context(patch)
        yield


def build(args, seed=0, **stage):
    """The model that Megatron-LM builds from `args`, with random weights, norms and biases unless `seed` is None."""
    get = args.get
    spec = get_gpt_decoder_block_spec(
        config := _config(args),
        use_transformer_engine=False,
        normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm,
        vp_stage=stage.get("vp_stage"),
    )
    model = GPTModel(
        config=config,
        transformer_layer_spec=spec,
        mtp_block_spec=get_gpt_mtp_block_spec(config, spec, False) if config.mtp_num_layers else None,
        vocab_size=args["padded_vocab_size"],
        max_sequence_length=args["max_position_embeddings"],
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_base=get("rotary_base", 10000),
        rotary_percent=get("rotary_percent", 1.0),
        rope_scaling=get("use_rope_scaling", False),
        rope_scaling_factor=get("rope_scaling_factor", 8.0),
        seq_len_interpolation_factor=get("rotary_seq_len_interpolation_factor"),
        **stage,
    )
    if seed is None:
        return model.eval()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in weights(model).items():
        is_gain = tensor.ndim == 1 and name.endswith("weight")
        tensor.normal_(float(is_gain), 0.2, generator=generator)
    return model.eval()


def weights(model):
    return {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}


def log_probs(model, tokens):
    """[position, token], from one pass without a KV cache."""
    return model(torch.tensor([tokens]), torch.arange(len(tokens))[None], None)[0].float().log_softmax(-1)


def save_dist(model, args, run, iteration=1, **metadata):
    """With stock `dist_checkpointing.save`, on every rank. `model` may be a list of virtual stages."""
    folder = start_iteration(run, iteration)
    dist_checkpointing.save(sharded(model, **metadata) | _common(args, iteration), str(folder))
    return folder


def load_dist(model, folder):
    """With stock `dist_checkpointing.load`. Returns the common state."""
    state = dist_checkpointing.load(sharded(model), str(folder))
    for key, stage in _keyed(model).items():
        stage.load_state_dict(state.pop(key), strict=True)
    return state


def sharded(model, prefix="", **metadata):
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {key: stage.sharded_state_dict(prefix=prefix, metadata=metadata) for key, stage in _keyed(model).items()}


def save_legacy(state_dicts, args, run, iteration=1, rank="mp_rank_00", **extra):
    """One rank's file as Megatron-LM lays it out, from a state dict for each virtual stage."""
    folder = start_iteration(run, iteration) / rank
    folder.mkdir(exist_ok=True)
    torch.save(_keyed(state_dicts) | _common(args, iteration) | extra, folder / "model_optim_rng.pt")
    return folder.parent


def start_iteration(run, iteration):
    folder = Path(run) / ("release" if iteration == "release" else f"iter_{iteration:07d}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(iteration))
    return folder


def _common(args, iteration):
    return {"args": argparse.Namespace(**args), "iteration": iteration, "checkpoint_version": 3.0}


def _keyed(stages):
    stages = stages if isinstance(stages, list) else [stages]
    return {f"model{index if len(stages) > 1 else ''}": stage for index, stage in enumerate(stages)}


def _config(args):
    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    names = {field.name for field in dataclasses.fields(kind)}
    fields = {name: value for name, value in args.items() if name in names} | {
        "num_moe_experts": args.get("num_experts"),
        "num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None,
        "num_layers_in_first_pipeline_stage": args.get("decoder_first_pipeline_num_layers"),
        "bias_activation_fusion": args["bias_swiglu_fusion" if args["swiglu"] else "bias_gelu_fusion"],
    }
    for switch, function, gated in (
        ("swiglu", F.silu, True),
        ("squared_relu", squared_relu, False),
        ("quick_geglu", quick_gelu, True),
    ):
        if args.get(switch):
            fields |= {"activation_func": function, "gated_linear_unit": gated}
    cpu = {"use_cpu_initialization": True, "perform_initialization": False, "pipeline_dtype": torch.float32}
    plain = {"moe_grouped_gemm": False, "moe_token_dispatcher_type": "allgather", "transformer_impl": "local"}
    config = kind(**(fields | cpu | plain | {"params_dtype": torch.float32, "bf16": False, "fp16": False}))
    if args["position_embedding_type"] == "yarn":
        config.yarn_rotary_scaling_factor = args["rotary_scaling_factor"]
        config.yarn_mscale, config.yarn_mscale_all_dim = args["mscale"], args["mscale_all_dim"]
        for name in ("original_max_position_embeddings", "beta_fast", "beta_slow", "correction_range_round_to_int"):
            setattr(config, f"yarn_{name}", args[f"yarn_{name}"])
    return config
