"""Adapters made and run by peft, and adapters laid out as Megatron-Bridge and NeMo save theirs."""

import json
import warnings
from contextlib import contextmanager

import torch
import torch.distributed.checkpoint as dcp
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from megaroll.models.shapes import tensor_shapes

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@contextmanager
def quietly():
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


def save_peft(base, folder, *, seed=0, size=0.1, new_tokens=(), safetensors=True, dtype=None, **config):
    """Write an adapter whose factors are all random. Returns the peft model, in float32."""
    import peft

    with quietly():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if new_tokens:
            tokenizer = AutoTokenizer.from_pretrained(base)
            tokenizer.add_tokens(list(new_tokens))
            tokenizer.save_pretrained(folder)
            model.resize_token_embeddings(model.config.vocab_size + len(new_tokens), mean_resizing=False)
            for table in (model.get_input_embeddings(), model.get_output_embeddings()):
                table.weight[-len(new_tokens) :].normal_(0, 0.3)
        model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": PROJECTIONS} | config))
        factors = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
        for parameter in factors:
            parameter.data = parameter.normal_(0, size).to(dtype or torch.float32)
        grown = {"save_embedding_layers": True} if new_tokens else {}
        model.save_pretrained(folder, safe_serialization=safetensors, **grown)
    return model.float().eval()


@torch.no_grad()
def peft_log_probs(model, result):
    """Of all the tokens of a result but its first."""
    tokens = torch.tensor(result.prompt_tokens + result.generated_tokens)
    return model(input_ids=tokens[None, :-1]).logits[0].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()


def save_megatron(architecture, folder, *, kind="bridge", seed=0, rank=4, alpha=12, name="LoRA"):
    """Random factors on the four fused layers, stacked over the layers. Returns what they add to each weight."""
    generator, shapes = torch.Generator().manual_seed(seed), tensor_shapes(architecture)
    tensors, changes, layers = {}, {}, architecture.num_layers
    for module in ("self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"):
        outputs, inputs = shapes[f"decoder.layers.0.{module}.weight"]
        a, b = (torch.randn(layers, *shape, generator=generator) / 10 for shape in ((rank, inputs), (outputs, rank)))
        stem = f"{'' if kind == 'bridge' else 'module.'}decoder.layers.{module}.adapter"
        tensors |= {f"{stem}.linear_in.weight": a, f"{stem}.linear_out.weight": b}
        changes |= {f"decoder.layers.{i}.{module}.weight": alpha / rank * b[i] @ a[i] for i in range(layers)}
    weights = folder / ("iter_0000020" if kind == "bridge" else "weights")
    with quietly():
        dcp.save(tensors, checkpoint_id=weights, no_dist=True)
    torch.save({}, weights / "common.pt")
    (weights / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    if kind == "bridge":
        settings = {"_target_": f"megatron.bridge.peft.lora.{name}", "dim": rank, "alpha": alpha}
        (weights / "run_config.yaml").write_text(yaml.safe_dump({"model": {}, "peft": settings}))
        (folder / "latest_checkpointed_iteration.txt").write_text("20")
        return changes
    (folder / "context").mkdir()
    module = "nemo.collections.llm.peft.lora"
    settings = {"_target_": f"{module}.{name}", "dim": rank, "alpha": alpha}
    model = {"config": {}} | ({"model_transform": settings} if kind == "nemo" else {})
    (folder / "context" / "model.yaml").write_text(yaml.safe_dump(model))
    objects = {  # as Fiddle serializes a Config
        "about": {
            "type": {"type": "pyref", "module": "fiddle._src.config", "name": "BuildableTraverserMetadata"},
            "items": [["Attr(name='fn_or_cls')", {"type": "pyref", "module": module, "name": name}]],
            "metadata": {"type": "pyref", "module": "fiddle._src.config", "name": "BuildableTraverserMetadata"},
        },
        "lo_ra_1": {
            "type": {"type": "pyref", "module": "fiddle._src.config", "name": "Config"},
            "items": [[f"Attr(name='{key}')", {"type": "leaf", "value": settings[key]}] for key in ("dim", "alpha")],
            "metadata": {"type": "ref", "key": "about"},
        },
    }
    (folder / "context" / "io.json").write_text(json.dumps({"objects": objects}))
    return changes
