"""`rl.log_probs`: the trainer's forward pass, on the kernels that sampled the rollouts."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.engines.frontend import intake
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import mappings
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops import sampler_types
from megaroll.ops.backends import kernels_for
from megaroll.rl.images import embed_with_images, with_images

Pair = tuple[list[int], list[int]]


def log_probs(
    model: Any,
    prompts: Any,
    continuations: Any,
    *,
    temperature: float = 1.0,
    images: Any = None,
    vocab_size: int | None = None,
) -> list[Tensor]:
    """For each continuation, its tokens' log-probabilities at `temperature`: float32, and differentiable.

    Both are token ids. Every rank of a replica passes the same, gets all values, and calls `backward()` on the
    same loss. Replicas that share experts call together. `images` are the prompts', as `generate` takes them.
    """
    live = LiveModel(model)
    live.finish_gathers(as_forward=True)
    inference_model = live.differentiable()
    with inference_model.ranks.together(inference_model.ranks.ep_group):
        live.check_foreign_code(runs_own_modules=live.own is not None)
        temperature = checks.positive("temperature", temperature)
        vocab_size = live.vocab_size(vocab_size)
        prompts, placeholders = with_images(live.first, inference_model, prompts, images)
        pairs = [_checked(inference_model, *pair, vocab_size) for pair in intake.pairs(prompts, continuations)]
    tree = _PrefixTree(pairs, placeholders)
    keys = [(placeholder.start, placeholder.key) for each in placeholders for placeholder in each]
    anyone_has_tokens = _agree(inference_model, (pairs, keys, temperature, vocab_size), bool(tree.tokens))
    with torch.autocast(inference_model.device.type, enabled=False):
        if tree.tokens:
            values = _run(inference_model, tree, temperature, vocab_size)
        else:
            if anyone_has_tokens:
                inference_model.serve_experts()
            values = mappings.new_link(inference_model.device).expand(0)
    return list(values.split([len(continuation) for _, continuation in pairs])) if pairs else []


class _PrefixTree:
    """The tokens to run, with each distinct prefix once: a token's bits depend on nothing else."""

    def __init__(self, pairs: Sequence[Pair], placeholders: Sequence[list[MultimodalPlaceholder]]) -> None:
        self.tokens: list[int] = []
        self.position_ids: list[int] = []
        self.sequences: list[np.ndarray] = []  # the rows of each that brought new ones
        self.outputs: list[int] = []  # the row that predicts each of `targets`
        self.targets = [token for _, continuation in pairs for token in continuation]
        self.placeholders: list[tuple[int, MultimodalPlaceholder]] = []  # each with its first row
        children: dict[tuple[int, object], int] = {}
        for (prompt, continuation), own in (item for item in zip(pairs, placeholders, strict=True) if item[0][1]):
            known = len(children)
            row = -1
            rows = []
            position_delta = 0
            starting = {placeholder.start: placeholder for placeholder in own}
            for position, token in enumerate((prompt + continuation)[:-1]):
                if placeholder := starting.get(position):
                    position_delta += placeholder.position_delta
                rows.append(
                    row := children.setdefault(
                        (row, (placeholder.key, position_delta) if placeholder else token), len(children)
                    )
                )
                if row == len(self.tokens):
                    self.placeholders += [(row, placeholder)] if placeholder else []
                    self.tokens.append(token)
                    self.position_ids.append(max(0, position - position_delta))
            if len(children) > known:
                self.sequences.append(np.array(rows))
            self.outputs += rows[len(prompt) - 1 :]


def _checked(model: LanguageModel, prompt: Any, continuation: Any, vocab_size: int) -> Pair:
    if any(isinstance(part, str) or prompt_forms.is_chat(part) for part in (prompt, continuation)):
        raise InvalidInputError("log_probs takes token ids, not text; pass those of the rollouts.")
    prompt, continuation = (prompt_forms.token_ids(part, vocab_size) for part in (prompt, continuation))
    if continuation and not prompt:
        raise InvalidInputError(prompt_forms.EMPTY)
    architecture = model.architecture
    length = len(prompt) + len(continuation) - 1
    if architecture.learned_positions and length > architecture.max_positions:
        raise InvalidInputError(
            f"A sequence needs {length:,} positions, but the model has {architecture.max_positions:,}; shorten it."
        )
    return prompt, continuation


def _agree(model: LanguageModel, arguments: object, has_tokens: bool) -> bool:
    """Check that the ranks made calls that fit together. Returns whether any of them has tokens to run."""
    ranks = model.ranks
    if len(ranks.ep_group) == 1:
        return has_tokens
    call = (ranks.leader, hashlib.blake2b(repr(arguments).encode()).digest())
    calls, working, training = map(
        set, zip(*ranks.exchange(ranks.ep_group, (call, has_tokens, torch.is_grad_enabled())), strict=True)
    )
    if len(calls) > len({leader for leader, _ in calls}) or len(training) > 1:
        raise RankError("The ranks of a replica made different calls to log_probs; pass the same on each.")
    if len(working) > 1 and torch.is_grad_enabled():
        raise RankError(
            "Replicas that share experts run backward together, but one has no tokens; give it a sequence of weight 0."
        )
    return any(working)


def _run(model: LanguageModel, tree: _PrefixTree, temperature: float, vocab_size: int) -> Tensor:
    device = model.device
    stages = model.pg_collection.pp
    sequences = WholeSequences(tree.sequences, device, np.array(tree.position_ids))
    with model.ranks.fatal() if len(model.ranks.ep_group) > 1 else contextlib.nullcontext():
        if model.pre_process:
            hidden = model.embed(*torch.tensor([tree.tokens, tree.position_ids], dtype=torch.int32, device=device))
            hidden = embed_with_images(model, hidden, tree.placeholders)
        else:
            shape = (len(tree.tokens), model.config.hidden_size)
            hidden = mappings.receive(mappings.new_link(device), shape, model.activation_dtype, stages)
        hidden = model.run_layers(hidden, sequences)
        if not model.post_process:
            return mappings.from_last_stage(mappings.send_on(hidden, stages), len(tree.targets), stages)
        scored = np.zeros(len(tree.targets), sampler_types.SAMPLING_METADATA)
        outputs, scored["row"] = np.unique(tree.outputs, return_inverse=True)
        scored["target"] = tree.targets
        scored["temperature"] = temperature
        scored["top_p"] = 1
        scored["mode"] = sampler_types.LOGPROBS_MODES.index("scaled")
        scored["edited_row"] = sampler_types.NONE
        logits = model.logits(hidden.index_select(0, torch.from_numpy(outputs).to(device)))
        return mappings.from_last_stage(_Scores.apply(logits, scored, vocab_size), len(tree.targets), stages)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, scored: np.ndarray, vocab_size: int) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.scored = scored
        ctx.vocab_size = vocab_size
        output = kernels_for(logits.device).sample(logits, scored, vocab_size, vocab_size)
        return torch.from_numpy(output.log_probs).to(logits.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (logits,) = ctx.saved_tensors
        temperature = float(ctx.scored["temperature"][0])
        rows, targets = (torch.tensor(ctx.scored[name].tolist(), device=grad.device) for name in ("row", "target"))
        grad = grad / temperature
        result = logits / temperature
        result[:, ctx.vocab_size :] = -torch.inf
        result.sub_(result.amax(1, keepdim=True)).exp_()
        result *= -(grad.new_zeros(len(result)).index_add_(0, rows, grad) / result.sum(1))[:, None]
        return result.index_put_((rows, targets), grad, accumulate=True), None, None
