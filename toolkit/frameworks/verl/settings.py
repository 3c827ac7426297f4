"""verl's rollout settings and sampling parameters, as megaroll's."""

from collections.abc import Mapping
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.controllers.params import SamplingParams

_LOGPROBS_MODES = {"processed_logprobs": "sampled", "raw_logprobs": "raw", "scaled": "scaled"}
# With these values, nothing but the temperature changes the distribution.
_NEUTRAL = {
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
}
_SAMPLING_KEYS = [
    *_NEUTRAL,
    *("temperature", "max_tokens", "max_new_tokens", "seed", "stop", "stop_token_ids", "ignore_eos", "logprobs"),
]


def refuse(owner: str, settings: Mapping[str, object]) -> None:
    """`settings` has each unsupported setting's name, and whether it is in use."""
    if used := [name for name, value in settings.items() if value]:
        raise UnsupportedError(f"{owner} does not support {' or '.join(used)}; go back to verl's default.")


def vocab_size_of(model_config: Any) -> int:
    """As `load` has it. Megatron pads the vocabulary beyond this."""
    return model_config.hf_config.get_text_config().vocab_size


def engine_options(config: Any) -> dict[str, Any]:
    """The options of `load` and `attach` for a RolloutConfig. `engine_kwargs.megaroll` has the last word."""
    refuse(
        "rollout.name=megaroll",
        {
            "rollout.full_determinism": config.full_determinism,
            "rollout.prometheus.enable": config.prometheus.enable,
            "rollout.profiler.enable": config.profiler is not None and config.profiler.enable,
            "model.mtp.enable_rollout": config.mtp is not None and config.mtp.enable and config.mtp.enable_rollout,
            "qat.enable": config.qat and config.qat.get("enable"),
        },
    )
    checks.one_of("rollout.logprobs_mode", config.logprobs_mode, list(_LOGPROBS_MODES))
    return {
        "max_batch_size": config.max_num_seqs,
        "max_batch_tokens": config.max_num_batched_tokens,
        "max_length": config.max_model_len,
        "kv_cache_memory_fraction": config.gpu_memory_utilization,
        "prefix_caching": config.enable_prefix_caching,
        "policy": config.scheduling_policy,
        "quantization": config.quantization,
        "random_seed": config.seed,
        **(config.engine_kwargs.get("megaroll") or {}),
    }


def sampling_params(
    config: Any, given: Mapping[str, Any], prompt_length: int, end_tokens: list[int], banned_tokens: list[int]
) -> SamplingParams:
    """`given` is an agent loop's dict, whose defaults are those of verl's vLLM server."""
    checks.known_names("sampling parameter", given, _SAMPLING_KEYS)
    chosen = {"repetition_penalty": config.repetition_penalty, "ignore_eos": config.ignore_eos}
    chosen |= {name: value for name, value in given.items() if value is not None and name != "logprobs"}
    room = min(config.response_length, config.prompt_length + config.response_length - prompt_length)
    chosen.setdefault("max_tokens", chosen.pop("max_new_tokens", max(1, room)))
    if not chosen["ignore_eos"]:
        chosen["stop_token_ids"] = [*chosen.get("stop_token_ids", ()), *end_tokens]
    mode = _LOGPROBS_MODES[config.logprobs_mode]
    # The ban is then left out of the log-probabilities, as it is out of the trainer's.
    if mode == "sampled" and all(chosen.get(name, values[0]) in values for name, values in _NEUTRAL.items()):
        mode = "scaled"
    return SamplingParams(
        **chosen,
        logprobs_mode=mode,
        logit_bias=dict.fromkeys(banned_tokens, float("-inf")) or None,
        routed_experts=config.enable_rollout_routing_replay,
    )
