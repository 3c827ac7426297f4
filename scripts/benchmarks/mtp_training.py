"""Trains an MTP layer for a Llama chat model on a CPU, and writes both as one Hugging Face folder.

    scripts/benchmark mtp_training FOLDER
    scripts/benchmark engine mtp --model FOLDER

The model stays as it is. It writes the training text itself, and the layer learns its distribution of the token after
the next one.
"""

import argparse
import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoModelForCausalLM

from benchmarks import models, mtp_data
from benchmarks.mtp_data import Conversations

BATCH = 12  # conversations
NUM_TARGETS = 2048  # a step's softmax is over the tokens of its own text and the commonest others
HELD_OUT = 32


class Mtp(nn.Module):
    """With DeepSeek's names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config
        size = config.hidden_size
        self.enorm = nn.RMSNorm(size, config.rms_norm_eps)
        self.hnorm = nn.RMSNorm(size, config.rms_norm_eps)
        self.eh_proj = nn.Linear(2 * size, size, bias=False)
        self.layer = type(model.model.layers[0])(config, 0)
        self.norm = nn.RMSNorm(size, config.rms_norm_eps)
        self.norm.load_state_dict(model.model.norm.state_dict())
        self.rotary = model.model.rotary_emb

    def forward(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1)).float()
        rotation = self.rotary(x, torch.arange(x.shape[1])[None])
        return self.norm(self.layer(x, position_embeddings=rotation))

    def stored(self, number: int) -> dict[str, Tensor]:
        names = {name: name.removeprefix("layer.") for name in self.state_dict()} | {
            "norm.weight": "shared_head.norm.weight"
        }
        return {f"model.layers.{number}.{names[name]}": value.bfloat16() for name, value in self.state_dict().items()}


def predictions(mtp: Mtp, model: Any, data: Conversations, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's outputs and the model's own hidden states for the same tokens, past the chat template's."""
    hidden = data.hidden[rows].float()
    with torch.autocast("cpu", torch.bfloat16):
        predicted = mtp(model.get_input_embeddings()(data.tokens[rows, 1:-1]), hidden[:, :-1])
    return predicted[:, data.num_shared :].flatten(0, 1), hidden[:, data.num_shared + 1 :].flatten(0, 1)


def train(model: Any, data: Conversations, epochs: int) -> Mtp:
    torch.manual_seed(0)
    mtp = Mtp(model)
    head = model.lm_head.weight.bfloat16()
    counts = data.tokens.flatten().bincount(minlength=len(head))
    # The hidden states share a large mean, which says nothing and would drown the rest.
    spread = data.hidden[:HELD_OUT].float().flatten(0, 1).std(0)
    matrices = [each for each in mtp.parameters() if each.ndim == 2]
    gains = [each for each in mtp.parameters() if each.ndim == 1]
    optimizers = [torch.optim.Muon(matrices, 0.015, weight_decay=0.1, momentum=0.9), torch.optim.Adam(gains, 5e-3)]
    batches = torch.cat([HELD_OUT + torch.randperm(len(data.tokens) - HELD_OUT) for _ in range(epochs)]).split(BATCH)
    schedules = [LambdaLR(each, lambda step: 1 - step / len(batches)) for each in optimizers]
    for step, rows in enumerate(batches, 1):
        predicted, wanted = predictions(mtp, model, data, rows)
        targets = head[counts.index_fill(0, data.tokens[rows].flatten(), counts.max()).topk(NUM_TARGETS).indices]
        teacher = (wanted.bfloat16() @ targets.T).float().softmax(-1)
        loss = F.cross_entropy((predicted.bfloat16() @ targets.T).float(), teacher)
        (loss + F.smooth_l1_loss(predicted / spread, wanted / spread)).backward()
        nn.utils.clip_grad_norm_(mtp.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % math.ceil(len(batches) / epochs) == 0 or step == len(batches):
            print(
                f"step {step}: agrees with the model on {agreement(mtp, model, data):.1%} of held-out tokens",
                flush=True,
            )
    return mtp


@torch.no_grad()
def agreement(mtp: Mtp, model: Any, data: Conversations) -> float:
    head = model.lm_head.weight.bfloat16()
    pairs = [predictions(mtp, model, data, rows) for rows in torch.arange(HELD_OUT).split(BATCH)]
    ours, theirs = (torch.cat([(x.bfloat16() @ head.T).argmax(-1) for x in side]) for side in zip(*pairs, strict=True))
    return (ours == theirs).float().mean().item()


def write(mtp: Mtp, source: Path, folder: Path) -> None:
    config = json.loads((source / "config.json").read_text())
    with models.building(folder) as partial:
        for path in source.iterdir():
            if path.suffix in (".json", ".jinja", ".txt"):
                shutil.copyfile(path, partial / path.name)
        (partial / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}, indent=2))
        tensors = load_file(source / "model.safetensors") | mtp.stored(config["num_hidden_layers"])
        save_file(tensors, partial / "model.safetensors", {"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark mtp_training", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="to write; it must not exist")
    parser.add_argument("--model", default=models.DEFAULT, help="with one weight file (%(default)s)")
    parser.add_argument("--conversations", type=int, default=6144, help="of 160 tokens each (%(default)s)")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--data", type=Path, help="a file that keeps the conversations for another run")
    args = parser.parse_args()
    if args.folder.exists() or args.conversations <= HELD_OUT:
        parser.error(f"name a new folder, and more than {HELD_OUT} conversations")
    source = Path(args.model) if Path(args.model).is_dir() else models.download(args.model)
    if args.data and args.data.exists():
        data = Conversations(*torch.load(args.data, mmap=True))
    else:
        data = mtp_data.write(str(source), args.conversations)
        if args.data:
            torch.save(tuple(data), args.data)
    print(f"{len(data.tokens):,} conversations after {time.process_time():.0f} CPU-seconds", flush=True)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    write(train(model, data, args.epochs), source, args.folder)
    print(f"Wrote {args.folder} after {time.process_time():.0f} CPU-seconds.")


if __name__ == "__main__":
    main()
