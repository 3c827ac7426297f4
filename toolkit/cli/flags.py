"""Groups of flags that commands share. A command asks for a group by taking it as a parameter."""

import dataclasses
import functools
import inspect
import json
import os
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megaroll.base import checks, machine
from megaroll.base.errors import InvalidInputError, LayoutError
from megaroll.base.options import POLICIES, EngineOptions, Layout
from megaroll.cli import console, launch

if TYPE_CHECKING:
    from megaroll.checkpoints.checkpoint import Checkpoint
    from megaroll.controllers.params import SamplingParams
    from megaroll.engines.text import TextEngine

MAX_LOCAL_RANKS = 256
LOGPROBS_MODES_HELP = (
    "Which log-probabilities to report: raw (the model's), scaled (after temperature) or sampled "
    "(of the distribution that was sampled from, after bias, penalties, grammar, temperature, top-k, top-p and min-p)"
)


def with_flag_groups(command: Callable[..., None], without: Collection[str] = ()) -> Callable[..., None]:
    """Show Typer the fields of each dataclass parameter as flags, and gather them again for the call.

    The fields in `without` get no flag, and keep their defaults.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in parameters.items() if dataclasses.is_dataclass(p.annotation)}
    flags = [parameter for name, parameter in parameters.items() if name not in groups]
    for group in groups.values():
        flags += (flag for name, flag in inspect.signature(group).parameters.items() if name not in without)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            shown = [field.name for field in dataclasses.fields(group) if field.name not in without]
            values[name] = group(**{field: values.pop(field) for field in shown})
        command(**values)

    run.__signature__ = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def option(panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, metavar=metavar)


_model = functools.partial(option, "Model")
_ranks = functools.partial(option, "Ranks")
_engine = functools.partial(option, "Engine")
_adapters = functools.partial(option, "Adapters")
_sampling = functools.partial(option, "Sampling")

Source = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A run folder, an iteration folder, a Hugging Face folder or a hub name."),
]
Iteration = Annotated[str | None, _model("An iteration's number, or release. Default: the newest.", metavar="N")]
Tokenizer = Annotated[str | None, _model("A tokenizer to use in place of the checkpoint's.")]
ConfigOverride = Annotated[list[str] | None, _model("Override a model config value. Repeatable.", metavar="KEY=VALUE")]


def parse_iteration(text: str | None) -> int | str | None:
    if text is None or text == "release":
        return text
    if not text.isdecimal() or len(text) > 18:
        raise InvalidInputError(f"--iteration must be a number or release, not {text!r:.60}.")
    return int(text)


def parse_pairs(flag: str, pairs: list[str] | dict[str, Any] | None) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is JSON if it can be, and text otherwise. Python callers give a dict."""
    if isinstance(pairs, dict):
        return pairs
    parsed = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not key or not equals:
            raise InvalidInputError(f"{flag} takes KEY=VALUE, not {pair!r:.60}.")
        try:
            parsed[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            parsed[key] = text
    return parsed


def _absolute(path_or_name: str) -> str:
    return os.path.realpath(path_or_name) if os.path.exists(path_or_name) else path_or_name


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The arguments of `megaroll.load`."""

    source: Source
    iteration: Iteration = None
    tokenizer: Tokenizer = None
    device: Annotated[str, _model("Where the model runs.")] = "auto"
    dtype: Annotated[str, _model("The weights' precision: auto (as stored), bfloat16, float16 or float32.")] = "auto"
    compute_dtype: Annotated[
        str, _model("The precision of products' inputs and of the KV cache: auto, float32 or bfloat16.")
    ] = "auto"
    quantization: Annotated[str | None, _model("Quantize weights and activations: int8. On a CPU only.")] = None
    config_override: ConfigOverride = None
    processor_option: Annotated[
        list[str] | None, _model("Override an image processor option. Repeatable.", metavar="KEY=VALUE")
    ] = None
    softmax_over_padding: Annotated[
        bool,
        _model("Count the vocabulary's padding in the softmax, as Megatron's loss does.", "--softmax-over-padding"),
    ] = False

    tp: Annotated[int, _ranks("Tensor-parallel size.")] = 1
    pp: Annotated[int, _ranks("Pipeline-parallel size.")] = 1
    ep: Annotated[int, _ranks("Expert-parallel size.")] = 1
    dp: Annotated[int | None, _ranks("Data-parallel size. Default: 1; under torchrun, from the world size.")] = None
    timeout_seconds: Annotated[float, _ranks("End the job when a rank has been frozen for this long.")] = (
        EngineOptions.timeout_seconds
    )

    max_length: Annotated[int | None, _engine("Maximum sequence length: prompt plus output tokens.")] = None
    max_batch_size: Annotated[int | None, _engine("Maximum sequences per step; each sample of a prompt is one.")] = None
    max_batch_tokens: Annotated[int | None, _engine("Maximum tokens per step. Longer prompts use chunked prefill.")] = (
        None
    )
    kv_cache_tokens: Annotated[int | None, _engine("KV cache size in tokens. Default: from free memory.")] = None
    kv_cache_memory_fraction: Annotated[
        float | None, _engine("Fraction of free memory for the KV cache. Default: 0.5 on a CPU, 0.9 on a GPU.")
    ] = None
    block_size: Annotated[int, _engine("Tokens per KV cache block.")] = EngineOptions.block_size
    policy: Annotated[str, _engine(f"Scheduling policy: {', '.join(POLICIES)}.")] = EngineOptions.policy
    no_prefix_caching: Annotated[bool, _engine("Turn off prefix caching.", "--no-prefix-caching")] = False
    speculation: Annotated[
        str | None, _engine("The source of draft tokens: ngram, or mtp for the checkpoint's MTP layers.")
    ] = None
    no_speculation: Annotated[
        bool, _engine("Turn off speculative decoding. The output is the same.", "--no-speculation")
    ] = False
    no_deterministic: Annotated[
        bool, _engine("On a GPU, use vendor kernels, which are not batch-invariant.", "--no-deterministic")
    ] = False
    num_threads: Annotated[int | None, _engine("Threads per rank. Default: its share of the cores.")] = None

    max_loras: Annotated[int, _adapters("Maximum LoRA adapters per step.")] = EngineOptions.max_loras
    max_cached_loras: Annotated[
        int | None, _adapters("Adapters cached in host memory. Default: twice --max-loras.")
    ] = None
    max_lora_rank: Annotated[int, _adapters("Maximum LoRA rank.")] = EngineOptions.max_lora_rank
    max_lora_extra_vocab: Annotated[int, _adapters("Maximum tokens that an adapter may add to the vocabulary.")] = (
        EngineOptions.max_lora_extra_vocab
    )

    def __post_init__(self) -> None:
        for name in ("tp", "pp", "ep", "dp"):
            if getattr(self, name) is not None:
                checks.integer(f"--{name}", getattr(self, name), 1)
        parse_iteration(self.iteration)
        EngineOptions(**self._options())
        self._check_world()

    @property
    def _layout(self) -> Layout:
        return Layout(tensor_parallel=self.tp, pipeline_parallel=self.pp, expert_parallel=self.ep)

    @property
    def ranks_to_start(self) -> int:
        """How many ranks this process must start with `run_ranks`; 0 if it runs the model itself."""
        count = self._layout.num_ranks * (self.dp or 1)
        return 0 if launch.is_rank() or count == 1 else count

    def run_ranks(self, drain_seconds: float | None = None) -> None:
        """Run this command as `ranks_to_start` ranks. A server gives its `drain_seconds`."""
        if self.ranks_to_start > 2 * machine.usable_cores():
            from megaroll.models.shapes import check_layout

            # So many ranks would queue for the cores just to import torch, and only then find a mistake.
            check_layout(self.open_checkpoint().architecture, self._layout)
        launch.run_ranks(self.ranks_to_start, self.timeout_seconds, drain_seconds)

    def open_checkpoint(self) -> "Checkpoint":
        from megaroll.checkpoints.source import open_checkpoint

        overrides = self._options()["config_overrides"]
        return open_checkpoint(self.source, iteration=parse_iteration(self.iteration), config_overrides=overrides)

    def choose(self) -> dict[str, Any]:
        """Pick the seed and the iteration once, so that all ranks, and a resumed run, use the same ones."""
        iteration = parse_iteration(self.iteration)
        if iteration is None and os.path.isdir(self.source):
            iteration = self.open_checkpoint().iteration
        return {"random_seed": secrets.randbits(53), "iteration": iteration}  # Any JSON reader keeps 53 bits.

    def shaping_settings(self) -> dict[str, Any]:
        """The settings that results depend on, besides the iteration. Layout, batching and cache change no result."""
        names = ("device", "dtype", "config_override", "softmax_over_padding", "max_length")
        return {
            "source": _absolute(self.source),
            "tokenizer": self.tokenizer and _absolute(self.tokenizer),
            **{name: getattr(self, name) for name in names},
            "deterministic": not self.no_deterministic,
            "processor_option": self.processor_option or None,
            # None by default, which is how a record that lacks them reads.
            "compute_dtype": None if self.compute_dtype == "auto" else self.compute_dtype,
            "quantization": self.quantization,
        }

    def _check_world(self) -> None:
        if self.ranks_to_start > MAX_LOCAL_RANKS:
            raise LayoutError(
                f"That layout has {self.ranks_to_start} ranks, and one machine starts at most {MAX_LOCAL_RANKS}; "
                "shrink it, or use torchrun on several."
            )
        world = launch.world_size()
        replica = self._layout.num_ranks
        if launch.is_rank() and (world != replica * self.dp if self.dp else world % replica):
            needs = f"x DP {self.dp} needs {replica * self.dp}" if self.dp else f"needs a multiple of {replica}"
            raise LayoutError(
                f"The world size is {world}, but {self._layout} {needs}; change the layout or the number of processes."
            )

    def _options(self) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(EngineOptions)}
        options = {name: value for name, value in vars(self).items() if name in names}
        options["prefix_caching"] = False if self.no_prefix_caching else None
        options["speculation"] = False if self.no_speculation else self.speculation
        options["processor_options"] = parse_pairs("--processor-option", self.processor_option) or None
        options["deterministic"] = not self.no_deterministic
        return options | {"config_overrides": parse_pairs("--config-override", self.config_override) or None}

    def load(self, **changes: Any) -> "TextEngine":
        """Every rank calls this. `changes` are further keywords of `megaroll.load`."""
        if console.stderr.is_terminal and launch.rank() == 0:
            console.stderr.print(console.printable(f"Loading {self.source}"), style="dim")
        from megaroll import load

        keywords = {
            "iteration": parse_iteration(self.iteration),
            "tokenizer": self.tokenizer,
            "device": self.device,
            "dtype": self.dtype,
            **dataclasses.asdict(self._layout),
            **self._options(),
        }
        return load(self.source, **keywords | changes)


@dataclass(frozen=True, kw_only=True)
class SamplingFlags:
    """The fields of `SamplingParams`."""

    max_tokens: Annotated[int, _sampling("Maximum tokens to generate per sample.")] = 256
    min_tokens: Annotated[int, _sampling("Tokens to generate before EOS is allowed.")] = 0
    n: Annotated[int, _sampling("Samples per prompt.", "--n", "-n")] = 1
    seed: Annotated[int | None, _sampling("Equal prompts and seeds give equal samples. Default: random.")] = None
    temperature: Annotated[float, _sampling("Sampling temperature; 0 is greedy.")] = 1.0
    top_k: Annotated[int, _sampling("Sample from the k most likely tokens; 0 is off.")] = 0
    top_p: Annotated[float, _sampling("Sample from the most likely tokens whose probabilities sum to p.")] = 1.0
    min_p: Annotated[float, _sampling("Drop tokens below this fraction of the top probability.")] = 0.0
    presence_penalty: Annotated[float, _sampling("Subtracted from the logit of every token already generated.")] = 0.0
    frequency_penalty: Annotated[
        float, _sampling("Subtracted from a token's logit for each time it was generated.")
    ] = 0.0
    repetition_penalty: Annotated[float, _sampling("Above 1, penalizes tokens of the prompt and the output.")] = 1.0
    logit_bias: Annotated[list[str] | None, _sampling("Add to a token's logit. Repeatable.", metavar="ID=BIAS")] = None
    stop: Annotated[list[str] | None, _sampling("Stop at this string. Repeatable.", metavar="TEXT")] = None
    stop_token_ids: Annotated[
        list[int] | None, _sampling("Stop at this token. Repeatable.", "--stop-token-id", metavar="ID")
    ] = None
    ignore_eos: Annotated[bool, _sampling("Keep generating after an EOS token.", "--ignore-eos")] = False
    no_skip_special_tokens: Annotated[
        bool, _sampling("Keep special tokens in the text.", "--no-skip-special-tokens")
    ] = False
    after_reasoning: Annotated[
        bool, _sampling("Begin stop strings and structured output where the reasoning ends.", "--after-reasoning")
    ] = False
    thinking_token_budget: Annotated[int | None, _sampling("End the reasoning after this many tokens.")] = None
    logprobs_mode: Annotated[str, _sampling(f"{LOGPROBS_MODES_HELP}.")] = "raw"
    top_logprobs: Annotated[int, _sampling("Also report this many most likely tokens at each position.")] = 0
    prompt_logprobs: Annotated[bool, _sampling("Also report the prompt's log-probabilities.", "--prompt-logprobs")] = (
        False
    )

    def params(self) -> "SamplingParams":
        from megaroll.controllers.params import SamplingParams

        fields = {name: value for name, value in vars(self).items() if value is not None}
        fields["skip_special_tokens"] = not fields.pop("no_skip_special_tokens")
        if biases := parse_pairs("--logit-bias", self.logit_bias):
            fields["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
        return SamplingParams(**fields)
