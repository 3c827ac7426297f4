"""Run folders laid out as the saving code of each trainer lays them out, in the order in which it writes.

Stock megatron-core saves the Megatron weights. A layout is a generator that yields after each file or folder.
"""

import argparse
import dataclasses
import functools
import json
import shutil

import torch
import yaml
from megatron.core import dist_checkpointing
from support import stock_megatron as stock
from support.tiny_hf import VOCAB_SIZE, tiny_tokenizer
from transformers import AutoConfig

from megaroll.checkpoints.convert import convert

TRACKER = "latest_checkpointed_iteration.txt"
ARGS = stock.LLAMA_ARGS | {"padded_vocab_size": 384, "vocab_size": VOCAB_SIZE, "max_position_embeddings": 256}
HF_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 256,
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": None,
    "eos_token_id": 0,
}
MEGATRON_CONFIG = {  # as Megatron-Bridge and NeMo spell it
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "gated_linear_unit": True,
    "seq_length": 256,
    "share_embeddings_and_output_weights": False,
    "layernorm_epsilon": 1e-5,
    "rotary_base": 10000.0,
    "rotary_percent": 1.0,
    **{name: ARGS[name] for name in ARGS.keys() & {*stock.FIELDS, "vocab_size", "position_embedding_type"}},
}


class Parts:
    """The pieces of which the layouts are made. The weights of a step are random, with that step as their seed."""

    def __init__(self, root):
        self.root = root
        self.base = save_base(root / "base")
        self.model = functools.cache(self._model)
        self.huggingface = functools.cache(self._huggingface)
        self.megatron = functools.cache(self._megatron)

    def _model(self, step):
        with stock.on_cpu():
            return stock.build(ARGS, step)

    def _megatron(self, step):
        """A run of Megatron-LM's own, with which the others are compared."""
        args = ARGS | {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(self.base)}
        model = self.model(step)
        with stock.on_cpu():
            return stock.save_dist(model, args, self.root / f"megatron-{step}", step).parent

    def _huggingface(self, step):
        return convert(self.megatron(step), self.root / f"hf-{step}", to="hf")

    def save_dist(self, step, folder, prefix="", **common):
        model = self.model(step)
        with stock.on_cpu():
            save_dist(stock.sharded(model, prefix) | common, folder)

    def export(self, step, folder):
        """Weights, then the config, then the tokenizer, as ms-swift and verl with a bridge write them."""
        source = self.huggingface(step)
        folder.mkdir(parents=True, exist_ok=True)
        weights = (source / "model.safetensors").read_bytes()
        for size in (len(weights) // 2, len(weights)):
            (folder / "model.safetensors").write_bytes(weights[:size])
            yield
        shutil.copy(source / "config.json", folder)
        yield
        tiny_tokenizer().save_pretrained(folder)


def save_base(folder, model_type="llama", **changes):
    AutoConfig.for_model(model_type, **HF_CONFIG | changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_dist(state, folder):
    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(folder))


def save_transformer_config(model, actor):
    """verl leaves out what is callable, and writes dtypes and enums as text."""
    settings = {field.name: getattr(model.config, field.name) for field in dataclasses.fields(model.config)}
    plain = {name: value for name, value in settings.items() if not callable(value)}
    (actor / "transformer_config.json").write_text(json.dumps(plain, default=str))


def verl(parts, run, step, *, level="", exports=False, role="actor"):
    folder = run / f"global_step_{step}"
    actor = folder / role
    if not exports:
        parts.save_dist(step, actor / level / "dist_ckpt")
        yield
        shutil.copytree(parts.base, actor / level / "huggingface")
    else:
        with stock.on_cpu():
            moment = dist_checkpointing.ShardedTensor.from_rank_offsets("optimizer.state.exp_avg.x", torch.ones(4))
            save_dist({"optimizer": moment}, actor / (level and "optimizer") / "dist_ckpt")
        if level:  # verl 0.9 makes this folder even with nothing to put into it
            (actor / level / "dist_ckpt").mkdir(parents=True)
        yield from parts.export(step, actor / level / "huggingface")
    yield
    save_transformer_config(parts.model(step), actor)
    yield
    torch.save({}, folder / ("data.pt" if role else "data_0.pt"))
    (run / TRACKER).write_text(str(step))


def nemo_rl(parts, run, step):
    folder = run / f"tmp_step_{step}"
    weights = folder / "policy" / "weights"
    parts.save_dist(step, weights / "iter_0000000", iteration=0)
    tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(parts.base)}
    model = MEGATRON_CONFIG | {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"}
    (weights / "iter_0000000" / "run_config.yaml").write_text(yaml.dump({"model": model, "tokenizer": tokenizer}))
    (weights / TRACKER).write_text("0")
    policy = {"model_name": str(parts.base), "tokenizer": {"name": str(parts.base), "chat_template": "default"}}
    (folder / "config.yaml").write_text(yaml.dump({"policy": policy}))
    yield
    folder.rename(run / f"step_{step}")


def swift(parts, run, step, *, safetensors=False, optimizer=True, lora=False, **changes):
    folder = run / f"checkpoint-{step}"
    arguments = {
        "model": "org/base",
        "model_dir": str(parts.base),
        "task_type": "causal_lm",
        "tuner_type": "lora" if lora else "full",
        "merge_lora": True,
        "save_safetensors": safetensors,
        "seq_length": 16,
        "rope_scaling": None,
        "megatron_extra_kwargs": {},
        "tensor_model_parallel_size": 1,
    } | changes
    iteration = folder / f"iter_{step:07d}"
    iteration.mkdir(parents=True)
    for place in (run, folder):
        (place / "args.json").write_text(json.dumps(arguments))
    yield
    common = {"args": argparse.Namespace(**arguments), "iteration": step}
    if optimizer:
        parts.save_dist(step, iteration, **common)
    else:
        torch.save(common, iteration / "common.pt")
    (folder / TRACKER).write_text(str(step))
    if lora:
        (folder / "adapter_config.json").write_text("{}")
        yield
        folder = shutil.copytree(folder, run / f"checkpoint-{step}-merged", ignore=shutil.ignore_patterns("adapter*"))
    if safetensors:
        yield
        yield from parts.export(step, folder)


def slime(parts, run, step):
    """Megatron-LM's own layout, with the state of the data source beside it."""
    (run / "rollout").mkdir(parents=True, exist_ok=True)
    yield
    shutil.copytree(parts.megatron(step), run, dirs_exist_ok=True)
    torch.save({}, run / "rollout" / f"global_dataset_state_dict_{step}.pt")


def slime_updates(parts, run, step):
    folder = shutil.copytree(
        parts.huggingface(step), run / f"weight_v{step:06d}", ignore=lambda *_: ["model.safetensors"]
    )
    yield
    shutil.copy(parts.huggingface(step) / "model.safetensors", folder)


def nemo(parts, run, step):
    # The loss falls, so the names sort the other way round.
    folder = run / "checkpoints" / f"default--val_loss={50 / step:.4f}-epoch=0-consumed_samples={step * 64.0}-last"
    marker = folder.with_name(f"{folder.name}-unfinished")
    folder.mkdir(parents=True)
    marker.touch()
    parts.save_dist(step, folder / "weights", "module.", global_step=step, epoch=0)
    # NeMo 2 ended before megatron-core began to keep this state among the shards.
    torch.save({"global_step": step, "epoch": 0}, folder / "weights" / "common.pt")
    yield
    tiny_tokenizer().save_pretrained(folder / "context" / "nemo_tokenizer")
    config = MEGATRON_CONFIG | {"_target_": "nemo.collections.llm.gpt.model.llama.Llama3Config8B"}
    model = {"config": config, "tokenizer": {"pretrained_model_name": "nemo_tokenizer"}}
    (folder / "context" / "model.yaml").write_text(yaml.dump(model))
    yield
    marker.unlink()


LAYOUTS = {
    "verl-0.5": verl,
    "verl-0.7-exported": functools.partial(verl, exports=True),
    "verl-0.9": functools.partial(verl, level="model"),
    "verl-0.9-exported": functools.partial(verl, level="model", exports=True),
    "verl-sft": functools.partial(verl, role=""),
    "nemo-rl": nemo_rl,
    "swift-4": swift,
    "swift-4-both": functools.partial(swift, safetensors=True),
    "swift-4-exported": functools.partial(swift, safetensors=True, optimizer=False),
    "swift-4-merged": functools.partial(swift, safetensors=True, optimizer=False, lora=True),
    "slime": slime,
    "slime-updates": slime_updates,
    "nemo-default-logger": nemo,
}


def save_run(layout, parts, run, steps, **options):
    for step in steps:
        list(LAYOUTS[layout](parts, run, step, **options))
    return run
