"""Tiny models with multi-token prediction layers, and what an engine drafts with them."""

import json
import re
import shutil
from collections import Counter

import torch
from megatron.core import parallel_state
from safetensors.torch import load_file, save_file
from support import stock_megatron as stock
from support.pool_audit import audit
from support.results import bits, mixed_requests
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import SamplingParams, rl

_OUTPUTS = re.compile(r"(o_proj|out_proj|down_proj|w2|output_linear)(\.weight)?$")
_DEEPSEEK = "enorm", "hnorm", "eh_proj", "shared_head.norm"
_QWEN = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"


def save_with_mtp(source, folder, good=True):
    """A copy of a Hugging Face folder, with an MTP layer under the names of its family.

    A `good` layer is often right, and not always: it passes on its embedding, and the model's layers add little.
    """
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    count, size = config["num_hidden_layers"], config["hidden_size"]
    root, layer = _prefixes(config)
    is_qwen = root == "mtp."
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return 0.15 * torch.randn(shape, generator=generator)

    for name, tensor in list(tensors.items()):
        if found := re.search(rf"\.layers\.{count - 1}\.(.*)", name):
            tensors[layer + found[1]] = tensor + noise(*tensor.shape) / 2
    (final_norm,) = (tensor for name, tensor in tensors.items() if name.endswith("model.norm.weight"))
    neutral = torch.full((size,), float(not is_qwen))  # Qwen's gains are zero-centred
    own = neutral + noise(size), neutral + noise(size), noise(size, 2 * size), neutral + noise(size)
    if good:
        tensors = {name: each / 300 if _OUTPUTS.search(name) else each for name, each in tensors.items()}
        tensors["lm_head.weight"] *= 8
        own = (
            neutral,
            neutral.clone(),
            0.15 * torch.eye(size, 2 * size) + noise(size, 2 * size) / 100,
            final_norm.clone(),
        )
    tensors |= {f"{root}{name}.weight": each for name, each in zip(_QWEN if is_qwen else _DEEPSEEK, own, strict=True)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    key = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
    (folder / "config.json").write_text(json.dumps(config | {key: 1}))
    return folder


@torch.no_grad()
def reference_logits(folder, scratch, tokens):
    """Of the MTP layer, by transformers' own modules: it takes the place of the model's last layer and final norm."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    count = config["num_hidden_layers"]
    root, layer = _prefixes(config)
    enorm, hnorm, projection, final = (
        tensors.pop(f"{root}{name}.weight") for name in (_QWEN if root == "mtp." else _DEEPSEEK)
    )
    own = {name.removeprefix(layer): tensors.pop(name) for name in list(tensors) if name.startswith(layer)}

    def load(name, tensors):
        shutil.copytree(folder, scratch / name)
        save_file(tensors, scratch / name / "model.safetensors", {"format": "pt"})
        return AutoModelForCausalLM.from_pretrained(scratch / name, dtype=torch.float32, attn_implementation="eager")

    def normalize(x, gain):
        model.model.norm.weight.copy_(gain)
        return model.model.norm(x)

    ids = torch.tensor([tokens])
    hidden = load("main", tensors).model(ids[:, :-1], use_cache=False).last_hidden_state
    last = re.compile(rf".*\.layers\.{count - 1}\.")
    model = load("mtp", {name: own[last.sub("", name)] if last.match(name) else each for name, each in tensors.items()})
    x = torch.cat([normalize(model.model.embed_tokens(ids[:, 1:]), enorm), normalize(hidden, hnorm)], -1) @ projection.T
    model.model.norm.weight.copy_(final)
    model.model.layers[-1].register_forward_pre_hook(lambda _, args: (x, *args[1:]))
    return model(ids[:, :-1], use_cache=False).logits[0]


def _prefixes(config):
    """Of the MTP layer's own tensors, and of those of its decoder layer."""
    if config["model_type"].startswith(("qwen3_next", "qwen3_5")):
        return "mtp.", "mtp.layers.0."
    return (f"model.layers.{config['num_hidden_layers']}.",) * 2


class Watch:
    """Counts what the steps of an engine's leader do with drafts, and audits its pools after each."""

    def __init__(self, engine):
        self.counts, self.drafts = Counter(), []
        scheduler = engine.scheduler
        update_from_output = scheduler.update_from_output

        def update(step):
            self.counts.update(steps=1, ahead=bool(step.decodes), mtp_passes=step.draft_depths is not None)
            for sequence, _, end, draft in step.chunks:
                accepted = max(0, len(sequence.tokens) - end - 1) if draft else 0  # or it is a prompt's rest
                self.counts.update(accepted=accepted, rejected=len(draft) - accepted, deep=accepted > 1)
                if sequence.draft is not None and sequence.draft.length == len(sequence.tokens):
                    self.drafts.append((sequence.draft.length, sequence.draft.tokens[0], sequence.draft.chances[0]))
            update_from_output(step)
            audit(scheduler)

        scheduler.update_from_output = update


def drafts_of(engine, prompt=range(5, 26), count=8):
    """A greedy sample's tokens, and for each length of it the first draft token and its probability."""
    watch = Watch(engine)
    params = SamplingParams.greedy(max_tokens=count, ignore_eos=True)
    (result,) = engine.generate([list(prompt)], sampling_params=params)
    del engine.scheduler.update_from_output
    return result.prompt_tokens + result.generated_tokens, watch.drafts


def on_layout(folder, other, run, layout):
    """On each rank: the bits and drafts with a checkpoint, after an update, and from what a trainer has saved."""
    options = {"kv_cache_tokens": 1024, "speculation": "mtp", **layout}
    prompts, params = mixed_requests(5)
    with megaroll.load(folder, **options) as engine:
        found = [bits(engine.generate(prompts, sampling_params=params)), drafts_of(engine)]
        trainer = rl.training_model(other, **layout)
        engine.update_weights(trainer)
        found.append(drafts_of(engine))
    rl.save_checkpoint(trainer, run, 1)
    with megaroll.load(run, **options) as engine:
        return [*found, drafts_of(engine)]


def on_megatrons_stages(args, saved, run):
    """On each of two stages: a stock model with MTP layers drafts, trains a step, and is saved and read back."""
    with stock.on_cpu(pipeline_model_parallel_size=2):
        first = parallel_state.is_pipeline_first_stage()
        args = args | {"pipeline_model_parallel_size": 2}
        trainer = stock.build(args, seed=None, pre_process=first, post_process=not first)
        is_tied = trainer.share_embeddings_and_output_weights
        load = rl.load_checkpoint if is_tied else stock.load_dist  # 0.16 has no sharded state dict for the tied model
        load(trainer, saved.parent if is_tied else saved)
        if is_tied and not first:
            trainer.output_layer.weight.zero_()  # Megatron never reads it
        with megaroll.attach(trainer, vocab_size=stock.VOCAB_SIZE) as engine:
            found = {"plain": drafts_of(engine)}
        with megaroll.attach(trainer, vocab_size=stock.VOCAB_SIZE, speculation="mtp") as engine:
            found["before"] = drafts_of(engine)
            with torch.enable_grad():
                rl.log_probs(trainer, [[5, 6]], [[7, 8, 9]])[0].sum().backward()
            rl.finalize_grads(trainer)
            assert rl.clip_grad_norm(trainer, 0.5) > 0.5
            torch.optim.SGD(trainer.parameters(), lr=1).step()
            found["after"] = drafts_of(engine)
        found["table"] = trainer.embedding.word_embeddings.weight.tolist()
        with megaroll.load(saved, speculation="mtp") as engine:
            engine.update_weights(trainer)
            found["updated"] = drafts_of(engine)
        rl.save_checkpoint(trainer, run, 1)
        trainer.embedding.word_embeddings.weight.zero_()
        rl.load_checkpoint(trainer, run)
        assert trainer.embedding.word_embeddings.weight.tolist() == found["table"]
    return found
