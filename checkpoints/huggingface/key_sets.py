"""The keys that many config.json files share, classed as read, refused, or harmless to the output."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Keys:
    """The keys of one section of a config."""

    read: frozenset[str]
    refused: frozenset[str]  # whenever they are set
    harmless: frozenset[str]

    def plus(self, *, read: str = "", refused: str = "", harmless: str = "") -> "Keys":
        """With more keys, which are separated by spaces."""
        return Keys(self.read | {*read.split()}, self.refused | {*refused.split()}, self.harmless | {*harmless.split()})

    def ignoring(self, key: str) -> "Keys":
        """For a family whose model does not read what its relatives do."""
        return Keys(self.read - {key}, self.refused, self.harmless | {key})

    def __contains__(self, key: object) -> bool:
        return key in self.read or key in self.refused or key in self.harmless


NONE = Keys(frozenset(), frozenset(), frozenset())
ANY = (
    NONE.plus(read="model_type dtype torch_dtype", refused="quantization_config per_layer_config pruned_heads")
    # Where the file came from, and notes of other programs.
    .plus(harmless="architectures transformers_version _name_or_path name_or_path _commit_hash tokenizer_class")
    .plus(harmless="transformers.js_config unsloth_version unsloth_fixed is_llama_config finetuning_task")
    # How transformers computes, and what it returns.
    .plus(harmless="use_cache return_dict output_attentions output_hidden_states chunk_size_feed_forward torchscript")
    .plus(
        harmless="attn_implementation _attn_implementation _attn_implementation_autoset _attn_implementation_internal"
    )
    .plus(harmless="experts_implementation _experts_implementation _flash_attn_2_enabled use_bfloat16 pretraining_tp")
    # Training, and heads other than the language model's.
    .plus(harmless="initializer_range attention_dropout gradient_checkpointing use_reentrant_checkpointing")
    .plus(harmless="neftune_noise_alpha tf_legacy_loss id2label label2id num_labels _num_labels problem_type")
    .plus(harmless="is_decoder is_encoder_decoder tie_encoder_decoder cross_attention_hidden_size")
    # The tokenizer adds these itself.
    .plus(harmless="bos_token_id pad_token_id _pad_token_id sep_token_id decoder_start_token_id")
    # Defaults of transformers' own `generate`, which it saved here before there was a generation_config.json.
    .plus(harmless="max_length min_length do_sample temperature top_k top_p typical_p repetition_penalty prefix")
    .plus(harmless="num_beams num_beam_groups diversity_penalty length_penalty early_stopping num_return_sequences")
    .plus(harmless="no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids exponential_decay_length_penalty")
    .plus(harmless="forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens output_scores")
    .plus(harmless="remove_invalid_values return_dict_in_generate task_specific_params")
)
TEXT = ANY.plus(read="vocab_size tie_word_embeddings eos_token_id is_causal").plus(
    read="num_hidden_layers hidden_size num_attention_heads max_position_embeddings",
    harmless="num_nextn_predict_layers mtp_num_hidden_layers",  # the tensors tell how many MTP layers there are
)
DECODER = (
    TEXT.plus(read="intermediate_size num_key_value_heads head_dim rms_norm_eps hidden_act")
    .plus(read="rope_parameters rope_scaling rope_theta partial_rotary_factor original_max_position_embeddings")
    # SmolVLM's training code left these in its language model's section.
    .plus(harmless="perceiver_config pixel_shuffle_factor")
)
WINDOWED = DECODER.plus(read="sliding_window layer_types")
EXPERTS = {
    "read": "num_experts num_local_experts num_experts_per_tok",
    "harmless": "output_router_logits router_aux_loss_coef router_jitter_noise",
}
