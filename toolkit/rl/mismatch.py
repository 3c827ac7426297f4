"""`rl.explain_mismatch`: why a model's own forward pass does not give the log-probabilities of a rollout."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.rounding import round_up
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.engines.frontend.agreement import require_equal
from megaroll.models import compat
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.rl.samples import Rollouts, Sample

_ROUNDING = 1e-4  # float32 stays below it: in a log-probability, and relatively in hidden states
_NOISE = ("hidden_dropout", "attention_dropout", "moe_input_jitter_eps")
_EDITS = (
    *("top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "logits_processor", "structured_output", "min_tokens"),
)


@dataclass(frozen=True)
class Mismatch:
    """A gap is an absolute difference of log-probabilities, over the sampled tokens."""

    max_gap: float
    mean_gap: float
    layer_gaps: dict[str, float]  # the relative difference of the outputs, from the embedding to the output layer
    first_layer: str | None  # the first of those that is above float32's rounding
    causes: dict[str, str]  # by name: what was found, and the fix

    def __str__(self) -> str:
        lines = [f"The log-probabilities differ by up to {self.max_gap:.2g}, and by {self.mean_gap:.2g} on average."]
        if self.first_layer is None:
            lines.append("Every layer agrees with the engine's, to float32's rounding.")
        else:
            lines.append(f"The gap opens at {self.first_layer}, by {self.layer_gaps[self.first_layer]:.2g} (relative).")
        return "\n".join(lines + [f"- {name}: {finding}" for name, finding in self.causes.items()])


@dataclass
class _Trace:
    """What one forward pass gave on this rank."""

    outputs: dict[str, Tensor] = field(default_factory=dict)  # by module, for the tokens that are no padding
    routes: dict[str, Tensor] = field(default_factory=dict)  # by layer: [tokens, top-k], ascending
    logits: Tensor | None = None  # on the last stage: those of the sampled tokens


class _Batch:
    """Samples padded on the right, which under causal attention changes nothing before it."""

    def __init__(self, samples: list[Sample], model: LanguageModel, vocab_size: int) -> None:
        sequences = [prompt_forms.token_ids(each.prompt_tokens + each.tokens, vocab_size) for each in samples]
        length = round_up(max(map(len, sequences)) - 1, collectives.size_of(model.pg_collection.tp))
        tokens = torch.zeros(len(samples), length, dtype=torch.long, device="cpu")
        real = torch.zeros(length, len(samples), dtype=torch.bool, device="cpu")
        sampled = []
        for column, (sample, sequence) in enumerate(zip(samples, sequences, strict=True)):
            tokens[column, : len(sequence) - 1] = torch.tensor(sequence[:-1], device="cpu")
            real[: len(sequence) - 1, column] = True
            params = sample.sampling_params
            temperature = 1.0 if params.logprobs_mode == "raw" else params.temperature or 1.0
            sampled += [
                (len(sample.prompt_tokens) - 1 + at, column, sample.tokens[at], sample.log_probs[at], temperature)
                for at, own in enumerate(sample.mask)
                if own
            ]
        self.tokens = tokens.to(model.device)
        self.positions = torch.arange(length, device=model.device).expand(len(samples), -1)
        self.real = real.to(model.device)
        self.rows, self.columns, self.targets, self.reported, self.temperatures = (
            torch.tensor(values, device=model.device) for values in zip(*sampled, strict=True)
        )

    def log_probs(self, logits: Tensor, temperature: float | None = None, rows: int | None = None) -> Tensor:
        """At the temperature at which the rollouts reported theirs, unless one is given."""
        scaled = logits[:, :rows].float() / (temperature or self.temperatures[:, None])
        return scaled.log_softmax(-1).gather(1, self.targets[:, None])[:, 0]


@torch.no_grad()
def explain_mismatch(
    model: Any, rollouts: Rollouts, *, temperature: float = 1.0, max_samples: int = 4, vocab_size: int | None = None
) -> Mismatch:
    """Run the model's own forward pass on some samples, as it is set now, and compare it with the rollouts.

    `temperature` is the one by which the trainer divides its logits. Ranks call as they do `log_probs`.
    """
    live = LiveModel(model)
    live.finish_gathers()
    ours = live.differentiable()
    ranks = ours.ranks
    with ranks.together(ranks.ep_group):
        temperature = checks.positive("temperature", temperature)
        vocab_size = live.vocab_size(vocab_size)
        samples = _chosen(rollouts, checks.integer("max_samples", max_samples, 1))
        if ours.architecture.vision is not None:
            raise UnsupportedError("rl.explain_mismatch takes text models only; pass the language model.")
        if live.adapter is not None and not live.own:
            live.adapter.refuse_forward()
        batch = _Batch(samples, ours, vocab_size)
    require_equal(ranks, ranks.replica, repr([each.prompt_tokens + each.tokens for each in samples]), "rollouts")

    with ranks.fatal() if len(ranks.ep_group) > 1 else contextlib.nullcontext():
        with torch.autocast(ours.device.type, enabled=False):
            engines = _through_stages(live, functools.partial(_our_chunk, ours, batch))
        with _same_random_state(ours.device):
            as_set = _through_stages(live, functools.partial(_their_chunk, ours, batch))
            with _in_eval_mode(live.chunks):
                quiet = _through_stages(live, functools.partial(_their_chunk, ours, batch))

    layer_gaps = {name: _relative(as_set.outputs[name], value) for name, value in engines.outputs.items()}
    flips = {name: int((quiet.routes[name] != value).any(1).sum()) for name, value in engines.routes.items()}
    measured = None
    if engines.logits is not None:
        layer_gaps["output_layer"], measured = _measure(batch, engines, as_set, quiet, temperature, vocab_size)
    reports_here = collectives.rank_in(ours.pg_collection.tp) == 0
    reports = ranks.exchange(ranks.replica, (layer_gaps, flips, measured) if reports_here else ({}, {}, None))
    layer_gaps = _in_order({name: gap for gaps, _, _ in reports for name, gap in gaps.items()})
    flips = _in_order({name: count for _, counts, _ in reports for name, count in counts.items() if count})
    gaps = next(each for _, _, each in reports if each is not None)
    foreign = next(filter(None, ranks.exchange(ranks.replica, _foreign_code(live))), None)

    causes = _causes(gaps, live, samples, temperature, vocab_size, ours.architecture.padded_vocab_size)
    if flips:
        causes["routing"] = (
            f"{sum(flips.values()):,} choices of experts differ, the first in {next(iter(flips))}. A small difference "
            "before a router flips a close choice; train with rl.log_probs, or replay rollouts.routed_experts."
        )
    if not gaps["layers"] <= _ROUNDING:
        causes |= _causes_in_layers(gaps["layers"], live, ours, foreign, bool(flips))
    first_layer = next((name for name, gap in layer_gaps.items() if not gap <= _ROUNDING), None)
    return Mismatch(gaps["max"], gaps["mean"], layer_gaps, first_layer, causes)


def _chosen(rollouts: Rollouts, count: int) -> list[Sample]:
    if not isinstance(rollouts, Rollouts):
        raise InvalidInputError(f"rollouts must be the result of rl.rollout, not a {type(rollouts).__name__}.")
    if not (samples := [sample for sample in rollouts.samples if any(sample.mask) and not sample.error]):
        raise InvalidInputError("These rollouts have no finished sample with tokens; pass some that do.")
    return samples[:count]


def _through_stages(live: LiveModel, run_chunk: Callable[[Any, Tensor | None, _Trace], Tensor]) -> _Trace:
    """One microbatch through the pipeline, whose virtual stages go round the ranks."""
    trace = _Trace()
    stages = live.groups.pp
    for chunk in live.chunks:
        arrived: list[Any] = [None]
        if not chunk.pre_process:
            dist.recv_object_list(arrived, group=stages, group_src=(stages.rank() - 1) % stages.size())
        out = run_chunk(chunk, arrived[0], trace)
        if chunk.post_process:
            trace.logits = out
        else:
            dist.send_object_list([out.cpu()], group=stages, group_dst=(stages.rank() + 1) % stages.size())
    return trace


def _our_chunk(model: LanguageModel, batch: _Batch, chunk: Any, hidden: Tensor | None, trace: _Trace) -> Tensor:
    if hidden is None:
        hidden = model.embed(batch.tokens.T.flatten(), batch.positions.T.flatten()).view(*batch.real.shape, -1)
        trace.outputs["embedding"] = hidden[batch.real]
    hidden = hidden.to(model.device)
    by_number = {layer.layer_number: layer for layer in model.decoder.layers}
    for layer in (by_number[each.layer_number] for each in chunk.decoder.layers):
        with _recording(layer, model, batch, trace):
            hidden, _ = layer(hidden)
    if not chunk.post_process:
        return hidden
    assert model.final_norm is not None
    return model.logits(model.final_norm(hidden[batch.rows, batch.columns]))


def _their_chunk(model: LanguageModel, batch: _Batch, chunk: Any, hidden: Tensor | None, trace: _Trace) -> Tensor:
    def keep_embeddings(_module: Any, _inputs: Any, out: Tensor) -> None:
        trace.outputs["embedding"] = _real_tokens(out, model, batch)

    with contextlib.ExitStack() as stack:
        if chunk.pre_process:
            stack.enter_context(chunk.embedding.register_forward_hook(keep_embeddings))
        for layer in chunk.decoder.layers:
            stack.enter_context(_recording(layer, model, batch, trace))
        stack.callback(chunk.set_input_tensor, chunk.decoder.input_tensor)
        chunk.set_input_tensor(None if hidden is None else hidden.to(model.device))
        out = chunk(batch.tokens, batch.positions, None)
    if not chunk.post_process:
        return out
    logits = out[batch.columns, batch.rows]
    is_whole = logits.shape[1] >= model.architecture.padded_vocab_size
    return logits if is_whole else torch.cat(collectives.gather(logits, model.pg_collection.tp), 1)


@contextlib.contextmanager
def _recording(layer: Any, model: LanguageModel, batch: _Batch, trace: _Trace) -> Iterator[None]:
    name = f"decoder.layers.{layer.layer_number - 1}"

    def keep_output(_module: Any, _inputs: Any, out: Any) -> None:
        trace.outputs[name] = _real_tokens(out[0], model, batch)

    def keep_routes(router: Any, _inputs: Any, out: Any) -> None:
        if out[1].dtype == torch.bool:  # Megatron's router returns a map of the chosen experts, and ours their numbers
            experts = out[1].flatten(0, -2).float().topk(router.config.moe_router_topk).indices.sort().values
        else:
            experts = out[0]
        trace.routes[name] = _real_tokens(experts.unflatten(0, (-1, len(batch.tokens))), model, batch)

    with contextlib.ExitStack() as stack:
        stack.enter_context(layer.register_forward_hook(keep_output))
        if (router := getattr(layer.mlp, "router", None)) is not None:
            stack.enter_context(router.register_forward_hook(keep_routes))
        yield


def _real_tokens(values: Tensor, model: LanguageModel, batch: _Batch) -> Tensor:
    """Of [length, samples, width], where with sequence parallelism each rank has a part of the length."""
    if len(values) < len(batch.real):
        values = torch.cat(collectives.gather(values, model.pg_collection.tp))
    return values[batch.real]


def _measure(
    batch: _Batch, engines: _Trace, as_set: _Trace, quiet: _Trace, temperature: float, vocab_size: int
) -> tuple[float, dict[str, float]]:
    """The output layer's relative gap; and the whole gap, with what each step from their pass to the rollouts adds."""
    assert engines.logits is not None and as_set.logits is not None and quiet.logits is not None
    # The engine may have had softmax_over_padding.
    exact = {rows: batch.log_probs(engines.logits, rows=rows) for rows in (vocab_size, None)}
    rows = min(exact, key=lambda rows: _gap(exact[rows], batch.reported))
    previous = theirs = batch.log_probs(as_set.logits, temperature)
    gaps = {"max": _gap(theirs, batch.reported), "mean": (theirs - batch.reported).abs().mean().item()}
    for name, values in {
        "dropout": batch.log_probs(quiet.logits, temperature),
        "temperature": batch.log_probs(quiet.logits),
        "padding": batch.log_probs(quiet.logits, rows=rows),
        "layers": exact[rows],
        "rollouts": batch.reported,
    }.items():
        gaps[name] = _gap(values, previous)
        previous = values
    return _relative(as_set.logits[:, :vocab_size], engines.logits[:, :vocab_size]), gaps


def _causes(
    gaps: dict[str, float], live: LiveModel, samples: list[Sample], temperature: float, vocab_size: int, rows: int
) -> dict[str, str]:
    """Those that one setting removes."""
    params = [sample.sampling_params for sample in samples]
    config = live.first.config
    noise = ", ".join(f"{name}={value}" for name in _NOISE if (value := getattr(config, name, None)))
    sampling = ", ".join(sorted({_sampling_of(each) for each in params}))
    findings = {
        "dropout": ("dropout", f"The model is in train mode ({noise}); call model.eval(), or set its dropout to 0."),
        "temperature": (
            "temperature",
            f"The logits were divided by {temperature:g}, but the rollouts have {sampling}. "
            "Sample with logprobs_mode='scaled' and divide by the same temperature, or with 'raw' and divide by none.",
        ),
        "padding": (
            "padded vocabulary",
            f"The softmax is over {rows:,} rows, of which {vocab_size:,} are tokens; mask the rest in the loss, "
            "or attach with softmax_over_padding=True.",
        ),
        "rollouts": (
            "weights",
            "The engine's own kernels give other values on this model too, so the samples are from other weights, "
            "another adapter, or another device or compute precision; compare before the optimizer steps.",
        ),
    }
    sampled = [each for each in params if each.logprobs_mode == "sampled"]
    plain = SamplingParams()
    edits = [name for name in _EDITS if any(getattr(each, name) != getattr(plain, name) for each in sampled)]
    if edits := edits + ["temperature=0"] * any(each.temperature == 0 for each in sampled):
        findings["rollouts"] = (
            "logprobs_mode",
            f"With 'sampled', the rollouts report log-probabilities after {', '.join(edits)}; use 'scaled'.",
        )
    return {
        name: f"up to {gaps[step]:.2g}. {finding}"
        for step, (name, finding) in findings.items()
        if not gaps[step] <= _ROUNDING
    }


def _causes_in_layers(
    gap: float, live: LiveModel, ours: LanguageModel, foreign: str | None, has_flips: bool
) -> dict[str, str]:
    """For the gap that is left between the two passes once all settings agree."""
    device = ours.device.type
    narrow = {f"{each.dtype} parameters" for each in live.tensors().values() if each.dtype != torch.float32}
    if torch.is_autocast_enabled(device):
        narrow.add(f"autocast to {torch.get_autocast_dtype(device)}")
    if getattr(live.first.config, "fp8", None):
        narrow.add("FP8")
    if device == "cuda" and torch.get_float32_matmul_precision() != "highest":
        narrow.add("TF32")
    causes = {}
    if foreign is not None:
        causes["added code"] = f"up to {gap:.2g}. {foreign}"
    if narrow:
        causes["precision"] = (
            f"up to {gap:.2g}. With {' and '.join(sorted(narrow)).replace('torch.', '')}, the two passes round "
            "differently; train with rl.log_probs, or correct with importance sampling."
        )
    if not causes and not has_flips:
        causes["unknown"] = f"up to {gap:.2g}, which no known cause explains; look at the layer where the gap opens."
    return causes


def _sampling_of(params: SamplingParams) -> str:
    return f"temperature={params.temperature:g} and logprobs_mode={params.logprobs_mode!r}"


def _foreign_code(live: LiveModel) -> str | None:
    try:
        live.check_foreign_code()
    except UnsupportedError as error:
        return str(error)
    return None


@contextlib.contextmanager
def _in_eval_mode(chunks: list[Any]) -> Iterator[None]:
    training = [module for chunk in chunks for module in chunk.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


@contextlib.contextmanager
def _same_random_state(device: torch.device) -> Iterator[None]:
    """Dropout draws from torch's generators, and on a GPU from Megatron's tracker too."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda":
            tracker = compat.get_cuda_rng_tracker()
            states = tracker.get_states().items()
            copies = {name: each.clone() if isinstance(each, Tensor) else each.clone_state() for name, each in states}
            if copies:
                stack.callback(tracker.set_states, copies)
        yield


def _gap(first: Tensor, second: Tensor) -> float:
    return (first - second).abs().max().item()


def _relative(theirs: Tensor, ours: Tensor) -> float:
    return ((theirs.float() - ours.float()).norm() / ours.float().norm().clamp(min=1e-30)).item()


def _in_order(by_module: dict[str, Any]) -> dict[str, Any]:
    ends = {"embedding": -1, "output_layer": float("inf")}
    return dict(sorted(by_module.items(), key=lambda item: ends.get(item[0]) or int(item[0].rpartition(".")[2])))
