"""`rl.log_probs`: the trainer's forward pass, on the kernels that sampled the rollouts."""

import contextlib
import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.base.rounding import cdiv
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.controllers import prompts as prompt_forms
from megaroll.models.executors.autograd import AutogradExecutor, SequenceParallelExecutor
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives, mappings
from megaroll.models.training import routing, scores
from megaroll.models.training.sequences import WholeSequences
from megaroll.rl import microbatches
from megaroll.rl.images import embed_with_images, rope_positions, with_images
from megaroll.rl.microbatches import PrefixTree, Trajectory

Pair = tuple[list[int], list[int]]


class _Settings(NamedTuple):
    scoring: scores.Scoring
    aux_losses: bool
    recompute: bool
    sequence_parallel: bool
    max_batch_tokens: int | None


def log_probs(
    model: Any,
    prompts: Any,
    continuations: Any,
    *,
    temperature: float = 1.0,
    images: Any = None,
    vocab_size: int | None = None,
    return_entropy: bool = False,
    return_aux_losses: bool = False,
    routed_experts: Any = None,
    recompute: bool = False,
    max_batch_tokens: int | None = None,
    sequence_parallel: bool | None = None,
) -> Any:
    """For each continuation, its tokens' log-probabilities at `temperature`: float32, and differentiable.

    Both are token ids. Every rank of a replica passes the same, gets all values, and calls `backward()` on the
    same loss. Replicas that share experts call together. `images` are as `generate` takes them, or `Rollouts.images`.

    The result is a list of tensors. It becomes a tuple, with a like list of entropies after it for `return_entropy`,
    and then a dict of the routers' losses for `return_aux_losses`. `routed_experts` replays a rollout's routing.
    The last three arguments save memory, and change no log-probability or entropy.
    """
    live = LiveModel(model)
    live.finish_gathers(as_forward=True)
    inference_model = live.differentiable()
    experts = inference_model.architecture.experts
    with inference_model.ranks.together(inference_model.ranks.ep_group):
        if sequence_parallel is None:
            sequence_parallel = bool(live.first.config.sequence_parallel)
        vocab_size = live.vocab_size(vocab_size)
        settings = _Settings(
            scores.Scoring(
                checks.positive("temperature", temperature), vocab_size, checks.flag("return_entropy", return_entropy)
            ),
            checks.flag("return_aux_losses", return_aux_losses),
            checks.flag("recompute", recompute),
            checks.flag("sequence_parallel", sequence_parallel) and collectives.size_of(live.groups.tp) > 1,
            None if max_batch_tokens is None else checks.integer("max_batch_tokens", max_batch_tokens, 1),
        )
        live.check_foreign_code(runs_own_modules=live.own is not None and not settings.sequence_parallel)
        if return_aux_losses and experts is None:
            raise InvalidInputError("This model has no experts, and so no auxiliary losses; leave that argument out.")
        given, placeholders = with_images(live.first, inference_model, prompts, continuations, images, vocab_size)
        pairs = [_checked(inference_model, *pair, vocab_size) for pair in given]
        trajectories = [Trajectory(*pair, own) for pair, own in zip(pairs, placeholders, strict=True)]
        if routed_experts is not None:
            trajectories = microbatches.with_routes(trajectories, routed_experts, experts)
    trees = microbatches.split(trajectories, settings.max_batch_tokens)
    count = _agree(inference_model, trajectories, settings, len(trees))
    with torch.autocast(inference_model.device.type, enabled=False):
        values, losses = _run(inference_model, trees, count, settings)
    lengths = [len(continuation) for _, continuation in pairs]
    results: list[Any] = [list(row.split(lengths)) if pairs else [] for row in values]
    if return_aux_losses:
        results.append(dict(zip(routing.AUX_LOSSES, losses, strict=True)))
    return tuple(results) if len(results) > 1 else results[0]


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


def _agree(model: LanguageModel, trajectories: list[Trajectory], settings: _Settings, count: int) -> int:
    """Check that the ranks made calls that fit together. Returns the most microbatches that any of them has."""
    ranks = model.ranks
    if len(ranks.ep_group) == 1:
        return count
    digest = hashlib.blake2b(repr(settings).encode())
    for prompt, continuation, placeholders, routes in trajectories:
        digest.update(repr((prompt, continuation, [(each.start, each.key) for each in placeholders])).encode())
        digest.update(b"" if routes is None else routes.tobytes())
    ours = (ranks.leader, digest.digest()), count, torch.is_grad_enabled(), settings.recompute
    calls, counts, training, recomputing = map(set, zip(*ranks.exchange(ranks.ep_group, ours), strict=True))
    if len(calls) > len({leader for leader, _ in calls}) or len(training) > 1:
        raise RankError("The ranks of a replica made different calls to log_probs; pass the same on each.")
    if len(recomputing) > 1:
        raise RankError("Replicas that share experts run backward together; pass the same `recompute` on each.")
    if 0 in counts and len(counts) > 1 and torch.is_grad_enabled():
        raise RankError(
            "Replicas that share experts run backward together, but one has no tokens; give it a sequence of weight 0."
        )
    return max(counts)


def _run(model: LanguageModel, trees: list[PrefixTree], count: int, settings: _Settings) -> tuple[Tensor, Tensor]:
    """The scores [1 or 2, targets] and the auxiliary losses, in `count` microbatches.

    A stage starts its next microbatch as soon as it has passed one on. Autograd takes the latest first on every
    stage, so the backward passes overlap in the same way.
    """
    stages = model.pg_collection.pp
    kinds = 1 + settings.scoring.entropy
    losses = torch.zeros(len(routing.AUX_LOSSES), dtype=torch.float32, device=model.device)
    if not trees:
        for _ in range(count):
            model.serve_experts()
        link = mappings.new_link(model.device)
        return link.expand(kinds, 0), losses * link
    num_targets = sum(len(tree.targets) for tree in trees)
    with model.ranks.fatal() if len(model.ranks.ep_group) > 1 else contextlib.nullcontext():
        outputs = []
        sums = []
        for index in range(count):
            is_filler = index >= len(trees)
            tree = microbatches.filler() if is_filler else trees[index]
            routes = _routing(model, tree, settings, is_filler)
            outputs.append(_run_microbatch(model, tree, routes, settings))
            if routes is not None and (found := routes.take_sums()) is not None:
                sums.append(found)
        ours = (
            torch.cat(outputs, dim=1)[:, :num_targets].flatten() if model.post_process else torch.stack(outputs).sum()
        )
        values = mappings.from_last_stage(ours, kinds * num_targets, stages)
        if settings.aux_losses:
            if sums and model.architecture.experts is not None:
                losses = routing.aux_losses(model.architecture.experts, sums)
            # As parts of one tensor, so that a loss on either takes every stage through its whole backward pass.
            joined = torch.cat([values, mappings.reduce_from_region(losses, stages)])
            values, losses = joined.split([len(values), len(losses)])
    return values.view(kinds, num_targets), losses


def _routing(model: LanguageModel, tree: PrefixTree, settings: _Settings, is_filler: bool) -> routing.Routing | None:
    experts = model.architecture.experts
    if experts is None or not (tree.routes or settings.aux_losses or is_filler):
        return None
    replayed = np.concatenate(tree.routes) if tree.routes else None
    counted = tree.sequences if settings.aux_losses and not is_filler else None
    return routing.Routing(experts, model.device, replayed, counted, is_filler)


def _run_microbatch(
    model: LanguageModel, tree: PrefixTree, routes: routing.Routing | None, settings: _Settings
) -> Tensor:
    """Its scores on the last stage, and a link to the next stage on the others."""
    device = model.device
    stages = model.pg_collection.pp
    length = len(tree.tokens)
    sequences = WholeSequences(tree.sequences, device, rope_positions(model, tree))
    group = model.pg_collection.tp if settings.sequence_parallel and length > 1 else None
    if group is None:
        executor = AutogradExecutor(sequences, routes)
    else:
        executor = SequenceParallelExecutor(sequences, routes, group, length)
    if model.pre_process:
        hidden = model.embed(*torch.tensor([tree.tokens, tree.position_ids], dtype=torch.int32, device=device))
        hidden = mappings.scatter_tokens(embed_with_images(model, hidden, tree.placeholders, settings.recompute), group)
    else:
        shape = (cdiv(length, collectives.size_of(group)), model.config.hidden_size)
        hidden = mappings.receive(mappings.new_link(device), shape, model.activation_dtype, stages)
    hidden = model.run_layers(hidden, executor, settings.recompute)
    if not model.post_process:
        return mappings.send_on(hidden, stages)
    hidden = mappings.gather_tokens(hidden, group, length)
    return scores.score(model, hidden, tree.outputs, tree.targets, settings.scoring, settings.recompute)
