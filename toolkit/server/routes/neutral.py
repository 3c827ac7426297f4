"""Fields of other engines' APIs that change nothing here. Routers and libraries send them unasked.

A field that cannot change a result is ignored. One for a feature that we lack passes only with the value that turns
the feature off. A route reads its own fields first, so it can give any of these a meaning.
"""

from megaroll.server.fields import Fields

_IGNORED = (
    # OpenAI
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    # vLLM
    *("request_id", "guided_decoding_backend", "output_kind", "detokenize", "data_parallel_rank"),
    # SGLang
    *("session_id", "conversation_id", "routing_key", "routed_dp_rank", "custom_labels", "external_trace_header"),
    *("log_metrics", "no_logs", "received_time", "stream_interval", "mm_hashes"),
    *("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"),
    # Megatron, and transformers' `generate`, whose arguments lm-eval passes on
    *("streaming_interval", "use_cache"),
)
_OFF_IF_FALSE_OR_EMPTY = (
    # vLLM
    *("use_beam_search", "bad_words", "allowed_token_ids", "logits_processors", "prompt_embeds", "structural_tag"),
    *("truncate_prompt_tokens", "guided_whitespace_pattern", "kv_transfer_params", "vllm_xargs", "media_io_kwargs"),
    *("mm_processor_kwargs", "logprob_token_ids"),
    # SGLang
    *("background", "return_bytes", "return_entropy", "return_hidden_states", "return_indexer_topk"),
    *("return_routed_experts", "return_prompt_token_ids", "return_meta_info", "return_sampling_mask"),
    *("return_cached_tokens_details", "return_spec_tokens_details", "return_flat_raw_sampling_mask"),
    *("return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs", "token_ids_logprob_rows"),
    *("return_input_ids_in_sglext", "return_output_ids_in_sglext", "require_reasoning", "session_params"),
    *("custom_params", "custom_logit_processor", "stop_regex", "input_embeds", "video_data", "audio_data"),
    *("use_audio_in_video", "images_config", "video_config", "modalities"),
    # Megatron and transformers
    *("prevent_retokenization", "early_stopping"),
)
_OFF_VALUES = {
    "verbosity": "medium",
    "best_of": 1,
    "length_penalty": 1,
    "include_reasoning": True,
    "spaces_between_special_tokens": True,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "routed_experts_start_len": 0,
    "beam_width": 1,
    "skip_prompt_log_probs": True,
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
}


def done(fields: Fields) -> None:
    """`fields.done()`, for a request to generate."""
    fields.ignore(*_IGNORED)
    fields.off(*_OFF_IF_FALSE_OR_EMPTY)
    fields.only(**_OFF_VALUES)
    fields.done()
