"""What to write in place of vLLM's options, for people who bring their scripts. docs/vllm.md has the same table."""

# vLLM's name: ours in Python, and our flag
_RENAMED = {
    "tensor_parallel_size": ("tensor_parallel", "--tp"),
    "pipeline_parallel_size": ("pipeline_parallel", "--pp"),
    "enable_expert_parallel": ("expert_parallel=N", "--ep N"),
    "data_parallel_size": ("more ranks than one replica needs", "--dp"),
    "max_model_len": ("max_length", "--max-length"),
    "max_num_seqs": ("max_batch_size", "--max-batch-size"),
    "max_num_batched_tokens": ("max_batch_tokens", "--max-batch-tokens"),
    "gpu_memory_utilization": ("kv_cache_memory_fraction", "--kv-cache-memory-fraction"),
    "num_gpu_blocks_override": ("kv_cache_tokens", "--kv-cache-tokens"),
    "kv_cache_dtype": ("compute_dtype", "--compute-dtype"),
    "enable_prefix_caching": ("prefix_caching", "--no-prefix-caching to turn it off"),
    "scheduling_policy": ("policy", "--policy"),
    "speculative_config": ("speculation", "--no-speculation to turn it off"),
    "hf_overrides": ("config_overrides", "--config-override"),
    "mm_processor_kwargs": ("processor_options", "--processor-option"),
    "max_cpu_loras": ("max_cached_loras", "--max-cached-loras"),
    "lora_modules": ("SamplingParams(lora=...)", "--lora"),
    "reasoning_parser": ("engine.parse", "--separate-reasoning"),
    "seed": ("random_seed", "a request's seed"),
    "logprobs": ("top_logprobs", "--top-logprobs"),
    "structured_outputs": ("structured_output", "--json-schema, --regex, --choice or --grammar"),
    "guided_decoding": ("structured_output", "--json-schema, --regex, --choice or --grammar"),
    "logits_processors": ("logits_processor", "logits_processor, from Python"),
}
_NEEDLESS = {
    "enable_chunked_prefill": "chunked prefill is always on",
    "enable_lora": "adapters are always allowed",
    "enable_sleep_mode": "sleep is always allowed",
    "enable_auto_tool_choice": "tool calls are always parsed",
    "tool_call_parser": "the chat template decides the parser",
    "trust_remote_code": "megaroll never runs code from a checkpoint",
    "enforce_eager": "a CPU has no graphs, and a GPU's change no result",
    "distributed_executor_backend": "ranks are processes of torchrun, or of the command itself",
    "swap_space": "preempted requests are recomputed",
}


def hint(name: str) -> str | None:
    """The end of an error about the unknown keyword or flag `name`, if vLLM knows it."""
    key = name.removeprefix("--").removeprefix("no-").replace("-", "_")
    if key in _RENAMED:
        return f"that is vLLM's name. Use {_RENAMED[key][name.startswith('--')]}."
    return f"that is vLLM's. Leave it out, as {_NEEDLESS[key]}." if key in _NEEDLESS else None
