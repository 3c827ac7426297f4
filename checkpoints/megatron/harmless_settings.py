"""The config fields and training arguments that cannot change what a GPTModel computes in eval mode, by reason.

A name that ends in `*` stands for all that begin so. `settings.py` has those that we read or refuse, which come first.
"""

import functools

# Precision and the choice of kernels change only the rounding of the same function. megaroll chooses its own.
# apply_query_key_layer_scaling divides the scores by the layer's number, and the softmax multiplies it back.
_PRECISION = """
    activation_func_fp8_input_store apply_query_key_layer_scaling apply_rope_fusion attention_backend
    attention_softmax_in_fp32 autocast_dtype batch_invariant_backend batch_invariant_collective batch_invariant_mode
    batch_invariant_peer_tp_size bf16 bias_dropout_add_fusion bias_dropout_fusion cuda_graph_* decode_only_cuda_graphs
    dense_grouped_gemm deterministic_mode disable_bf16_reduced_precision_matmul disable_jit_fuser
    disable_parameter_transpose_cache enable_autocast enable_cuda_graph enable_experimental external_cuda_graph
    fallback_to_eager_attn first_last_layers_bf16 flash_attention_version flash_decode fp16 fp32_residual_connection fp4
    fp4_* fp8 fp8_* fused_residual_rmsnorm fused_single_qkv_rope keep_fp8_transpose_cache
    keep_fp8_transpose_cache_when_using_custom_fsdp kitchen_attention_backend kitchen_config_file kitchen_recipe_number
    logit_dtype masked_softmax_fusion memory_efficient_layer_norm mlp_chunks_for_prefill mlp_chunks_for_training
    moe_combine_bwd_dtype moe_dispatch_fwd_dtype moe_ep_invariant_combine moe_grouped_gemm moe_megakernel_backend
    moe_megakernel_backend_config moe_permute_fusion moe_permute_fusion_into_hybridep moe_router_dtype moe_router_fusion
    moe_router_padding_for_fp8 moe_router_padding_for_quantization moe_single_grouped_bias moe_single_grouped_weight
    moe_training_matches_inference moe_use_grouped_tensor moe_use_legacy_grouped_gemm no_persist_layer_norm
    num_layers_at_end_in_bf16 num_layers_at_start_in_bf16 params_dtype persist_layer_norm pipeline_dtype quant_recipe
    te_precision_config_file tp_only_amax_red transformer_impl triton_autotune_* use_flash_attn
    use_fused_weighted_squared_relu use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert
    use_inference_optimized_layers use_kitchen use_kitchen_attention
"""

# Where a tensor lives, how it is sent, and whether it is kept or recomputed. The legacy reader uses some of these to
# join shards.
_PARALLELISM = """
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split activation_offload_fraction allgather_cp
    async_tensor_model_parallel_allreduce attention_cp_layout batch_p2p_comm batch_p2p_sync batch_parallel_size
    checkpoint_activations clone_scatter_output_in_embedding context_parallel_size cp_comm_type cp_partition_mode
    cpu_offloading* create_all_gather_group create_separate_param_all_gather_groups data_parallel_size
    deallocate_pipeline_outputs decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers
    delay_offload_until_cuda_graph delta_offload_bytes_across_pp_ranks disable_symmetric_registration
    distribute_saved_activations distributed_backend distributed_timeout_minutes distributed_timeout_seconds_after_init
    dynamic_context_parallel empty_unused_memory_level enable_gloo_process_groups encoder_pipeline_model_parallel_size
    encoder_tensor_model_parallel_size ep_overlap_early_attn_memory_release expert_gtp_weight_remat_size
    expert_tensor_parallel_num_weight_shards expert_tensor_parallel_size external_gpu_device_mapping fake_process_group
    fine_grained_activation_offloading fine_grained_offloading_buffer_size_gib
    fine_grained_offloading_max_inflight_offloads gtp_expert_remat_nccl_ub gtp_remat_nccl_ub
    gtp_remat_num_sequence_shards gtp_remat_opt_in_modules gtp_remat_reduce_scatter_with_fp32_accumulation
    gtp_weight_remat_size hierarchical_context_parallel_sizes high_priority_a2a_comm_stream high_priority_stream_groups
    hybrid_context_parallel lazy_mpu_init local_rank manual_gc manual_gc_eval manual_gc_interval
    max_seq_length_per_sample max_seqlen_per_dp_cp_rank microbatch_group_size_per_vp_stage
    min_dynamic_context_parallel_size min_offloaded_tensor_size model_parallel_size moe_deepep_num_sms moe_enable_deepep
    moe_extended_tp moe_flex_dispatcher_backend moe_flex_dispatcher_num_sms moe_hybridep_num_blocks_permute
    moe_hybridep_num_blocks_unpermute moe_hybridep_num_sms moe_hybridep_num_sms_preprocessing
    moe_hybridep_pad_uneven_dispatch_inputs moe_hybridep_pad_variable_tokens moe_hybridep_routing_map_mode
    moe_layer_recompute moe_ncclep_static_shape moe_ncclep_use_symm_mem moe_ncclep_zero_copy moe_paged_stash
    moe_paged_stash_buffer_size_factor_cpu moe_paged_stash_buffer_size_factor_cuda moe_paged_stash_page_size
    moe_shared_expert_overlap moe_token_dispatcher_type moe_virtual_expert_load_balance nccl_all_reduce_for_prefill
    nccl_communicator_config_path nccl_ub num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage
    num_layers_per_virtual_pipeline_stage num_microbatches_with_partial_activation_checkpoints
    num_virtual_stages_per_pipeline_rank offload_modules overlap_* pad_packed_seq_alignment parallel_output
    pipeline_model_parallel_comm_backend pipeline_model_parallel_layout pipeline_model_parallel_split_rank rank
    recompute_* scatter_embedding_sequence_parallel scatter_gather_tensors_in_pipeline sequence_packing_scheduler
    sequence_parallel sharp_enabled_group standalone_embedding_stage symmetric_ar_type
    tensor_parallel_num_sequence_shards tensor_parallel_num_weight_shards thd_max_packed_sequences
    thd_tail_padding_policy tp_comm_* transformer_pipeline_model_parallel_size use_gloo_process_groups
    use_ring_exchange_p2p use_sharp use_tp_pp_dp_mapping variable_seq_lengths world_size
"""

# Initialization, dropout, losses, gradients and the optimizer. The weights hold all that these did.
_TRAINING = """
    accumulate_allreduce_grads_in_fp32 adam_* align_grad_reduce align_param_gather apply_wd_to_qk_layernorm
    attention_dropout batch_size calculate_per_token_loss chunked_optimizer_state_offload clip_grad consumed_train_bins
    consumed_train_samples consumed_valid_samples cross_entropy_fusion_impl cross_entropy_loss_fusion
    cross_entropy_mxfp8_grad curr_iteration data_parallel_random_init data_parallel_sharding_strategy ddp_* decoupled_lr
    decoupled_min_lr decrease_batch_size_if_needed defer_embedding_wgrad_compute delay_wgrad_compute
    disable_grad_buffers_cpu_backup disable_param_buffers_cpu_backup do_test do_train do_valid embedding_init_method
    embedding_init_method_std embedding_min_norm enable_full_sharding_in_hsdp end_weight_decay eval_empty_cuda_cache
    eval_global_batch_size eval_interval eval_iters eval_micro_batch_size exp_avg_dtype exp_avg_sq_dtype
    expert_data_parallel_sharding_strategy expert_num_distributed_optimizer_instances expert_outer_dp_sharding_strategy
    export_kd_cfg export_kd_teacher_ckpt_format export_kd_teacher_load export_kd_teacher_model_config
    finalize_model_grads_func finetune fp16_lm_cross_entropy freeze_all_layers freeze_base_for_mtp
    freeze_base_model_for_mtp fsdp_db_use_persist_buf_on_alloc_fail fsdp_double_buffer fsdp_manual_registration
    full_validation global_batch_size grad_reduce_in_bf16 grad_scale_func grad_sync_func gradient_accumulation_fusion
    gradient_reduce_div_fusion grpo_* head_lr_mult hfsdp_param_gather_overlap hidden_dropout hysteresis init_method
    init_method_std init_method_xavier_uniform init_model_with_meta_device initial_loss_scale iteration
    iterations_to_skip langrl_env_config langrl_external_server langrl_inference_server_conversation_template
    langrl_inference_server_type layer_wise_param_layout lion_beta1 lion_beta2 logits_load_* logits_save_* loss_scale
    loss_scale_window lr lr_* main_grads_dtype main_params_dtype max_steps megatron_fsdp_* micro_batch_size
    min_loss_scale min_lr moe_aux_loss_coeff moe_enable_routing_replay moe_grad_scale_func moe_router_aux_loss_fusion
    moe_router_bias_update_rate moe_router_skip_muon moe_upcycling_granularity moe_use_upcycling moe_z_loss_coeff
    multiple_validation_sets muon_* no_sync_func no_weight_decay_cond_type num_distributed_optimizer_instances
    num_floating_point_operations_so_far offload_optimizer_states optimizer optimizer_cpu_offload optimizer_cuda_graph
    optimizer_offload_fraction optimizer_state_offload_chunk_size_mb optimizer_state_offload_fraction
    outer_dp_sharding_strategy output_layer_init_method override_opt_param_scheduler param_sync_func
    perform_initialization perform_rl_step phase_transition_iterations pin_cpu_grads pin_cpu_params qad_train_target
    qk_clip qk_clip_alpha qk_clip_threshold rampup_batch_size refit_execution_batch_bytes refit_method
    reuse_grad_buf_for_mxfp8_param_ag rl_* rmsnorm_weight_decay_mult seed sgd_momentum skip_sync_grad_norm_across_mp
    skip_train skipped_train_samples start_eval_at_iter start_weight_decay step_batch_size_schedule
    step_lr_rescale_schedule step_lr_rescale_warmup_samples suggested_communication_unit_size te_rng_tracker
    torch_fsdp2_reshard_after_forward train_full_dataset train_iters train_samples train_sync_interval
    use_checkpoint_opt_param_scheduler use_cpu_initialization use_custom_fsdp use_distributed_optimizer
    use_layer_wise_distributed_optimizer use_layer_wise_param_layout use_megatron_fsdp use_precision_aware_optimizer
    use_te_rng_tracker use_torch_fsdp2 use_torch_optimizer_for_cpu_offload validation_set_names warmup weight_decay
    weight_decay_incr_style wgrad_deferral_limit
"""

# The data, and how text became tokens. `tokenizers.py` reads those that name the tokenizer.
_DATA = """
    allow_ambiguous_pad_tokens block_data_path chat_template create_attention_mask_in_dataloader data_args_path
    data_cache_path data_path data_sharding dataloader_* decoder_seq_length encoder_seq_length eod_mask_loss
    evidence_data_path fim_* finetune_data_files finetune_data_split finetune_hf_dataset legacy_tokenizer
    make_vocab_size_divisible_by merge_file metadata_path mid_level_dataset_surplus mmap_bin_files mock_data
    null_tokenizer_eod_id null_tokenizer_pad_id num_dataset_builder_threads num_workers object_storage_cache_path
    pad_vocab_size per_dataset_sequences_path per_split_data_args_path persistent_workers pin_memory
    renormalize_blend_weights reset_attention_mask reset_position_ids s3_cache_path sft sft_loss_log_mode
    sft_mock_dataset_config_json sft_tokenizer_prompt_format should_pad_vocab special_tokens split test_data_path
    tiktoken_num_special_tokens tiktoken_pattern tiktoken_special_tokens titles_data_path
    tokenizer_hf_include_special_tokens tokenizer_hf_no_include_special_tokens tokenizer_hf_no_use_fast
    tokenizer_hf_use_fast tokenizer_metadata tokenizer_model tokenizer_sentencepiece_ignore_extra_whitespaces
    tokenizer_sentencepiece_legacy tokenizer_special_tokens tokenizer_type train_data_path trust_remote_code
    use_arbitrary_attention_mask use_gigatoken use_varlen_dataset valid_data_path varlen_mock_dataset_config_json
    varlen_sbhd_validation vocab_extra_ids vocab_file
"""

# Saving, logging, profiling, fault tolerance, and Megatron's own inference engine.
_OPERATIONS = """
    adlr_autoresume adlr_autoresume_interval app_tag_run_name app_tag_run_version async_ckpt_cpu_priority
    async_ckpt_io_priority async_ckpt_use_cpu_shm async_save async_strategy async_write_results_mp_mode
    auto_detect_ckpt_format barrier_with_L1_time calc_ft_timeouts check_for_large_grads check_for_nan_in_loss_and_grad
    check_for_spiky_loss check_optimizer_step_success check_weight_hash_across_dp_replicas_interval ckpt_*
    config_logger_dir coordinator_host disable_chunked_prefill disable_msc_deprecated disable_straggler_on_startup
    disagg_kv_transport_backend dist_ckpt_* distrib_optim_* dump_param_to_param_group_map enable_chunked_prefill
    enable_ft_package enable_msc enable_one_logger error_injection_rate error_injection_type exit_duration_in_mins
    exit_interval exit_on_missing_checkpoint exit_signal exit_signal_handler exit_signal_handler_for_dataloader
    exit_signal_handler_for_training export_default_te_spec export_force_local_attention export_legacy_megatron
    export_te_mcore_model fault_injector_* flight_recorder_* ft_num_warmup_iters gpu_sniff_test_interval
    hetereogenous_dist_checkpoint host inference_* inprocess_* kv_cache_management_mode load load_main_params_from_ckpt
    load_model_opt_format log_batch_size_to_tensorboard log_device_memory_used log_energy log_interval
    log_learning_rate_to_tensorboard log_loss_scale_to_tensorboard log_max_attention_logit log_memory_interval
    log_memory_to_tensorboard log_moe_overload_factor log_num_zeros_in_grad log_params_norm log_progress log_straggler
    log_throughput log_timers_to_tensorboard log_validation_ppl_to_tensorboard log_world_size_to_tensorboard
    logging_level max_tokens_to_oom memory_snapshot_path modelopt_enabled moe_pad_experts_for_cuda_graph_inference
    moe_per_layer_logging moe_routing_trace_capture_hidden_states moe_routing_trace_capture_logits
    moe_routing_trace_dump_weights moe_routing_trace_max_training_iters moe_routing_trace_path no_load_optim no_load_rng
    no_save_optim no_save_rng non_persistent_ckpt_type non_persistent_global_ckpt_dir non_persistent_local_ckpt_algo
    non_persistent_local_ckpt_dir non_persistent_save_interval num_speculative_tokens nvtx_ranges
    offset_sampling_seed_by_dp_rank one_logger_* otel_* override_ckpt_iteration pretrained_checkpoint profile
    profile_ranks profile_step_end profile_step_start pytorch_profiler_collect_callstack pytorch_profiler_collect_chakra
    pytorch_profiler_collect_shapes record_memory_history record_shapes replication replication_factor replication_jump
    rerun_mode result_rejected_tracker_filename run_workload_inspector_server save save_activations_interval
    save_dgrads_interval save_interval save_params_interval save_retain_interval save_tokenizer_assets
    save_tokens_per_expert_interval save_wgrads_interval spiky_loss_factor static_kv_memory_pointers
    straggler_ctrlr_port straggler_minmax_count stream_ckpt_dequant strict_fsdp_dtensor_load tensor_metrics
    tensorboard_* test_mode timers timing_log_level timing_log_option to_test use_checkpoint_args use_dist_ckpt
    use_dist_ckpt_deprecated use_legacy_static_engine use_mp_args_from_checkpoint_args use_persistent_ckpt_worker
    use_pytorch_profiler use_tokenizer_model_from_checkpoint_args verify_integrity wandb_*
"""

# Read only by a block that a refused setting switches on, by multi-token prediction layers, which follow the main
# model, or by the scripts of other kinds of model.
_OF_ABSENT_BLOCKS = """
    actual_vocab_size apply_dsa_kernel_fusion bert_binary_head bert_embedder_type
    bert_load biencoder_projection_dim biencoder_shared_query_context_model
    classes_fraction csa_* data_per_class_fraction dino_* disable_mamba_mem_eff_path dsa_* embedding_path
    experimental_attention_variant_loss_scale_func gdn_* gdp_* hash_moe_vocab_size ict_head_size ict_load
    indexer_batch_size indexer_log_interval iter_per_epoch keep_mtp_in_bf16
    linear_cp_layout linear_cp_mode mamba_* mask_factor mask_prob mask_type mhc_*
    moe_pad_expert_input_to_capacity moe_router_qb_num_bins moe_router_quantile_balancing_ema
    moe_router_quantile_balancing_estimation_scope moe_shortcut_disable_mtp moe_shortcut_parallel moe_shortcut_post_norm
    moe_token_drop_policy mrope_interleaved mrope_section mtp_* mup_* num_channels num_classes num_residual_streams
    o_groups o_lora_rank output_bert_embeddings output_projection_groups
    output_projection_lora_rank per_block_parameters query_in_block_prob
    relative_attention_max_distance relative_attention_num_buckets residual_stream_recompute_num_layers
    retriever_report_topk_accuracies retriever_score_scaling retriever_seq_length retro_* rmsnorm_impl
    sample_rate short_seq_prob swin_backbone_type use_fused_mhc
    use_mamba_mem_eff_path use_one_sent_docs vision_backbone_type vision_pretraining vision_pretraining_type
    wide_residual_learned_retention wide_residual_retention_init wide_residual_retention_max_forget
    wide_residual_streamwise_sigmoid_init_scale
"""

# megatron-core's GPTModel never reads these.
_UNUSED = """
    add_position_embedding apply_residual_connection_post_layernorm deprecated_use_mcore_models encoder_num_layers
    model_type moe_token_dropping onnx_safe openai_gelu
"""

# Where a model came from, and the steps of its training loop.
_BRIDGE_AND_NEMO = """
    data_step_fn extra_checkpoint_metadata forward_step_fn generation_config hf_model_id hf_model_revision
    hf_model_text_only
"""

# The data, freezing and video options of Megatron-LM's multimodal scripts, and the sizes that the tensors show. The
# rest of their arguments are in `vision_settings.py`.
_MULTIMODAL = """
    allow_checkpoint_without_temporal_compression allow_cross_sample_attention allow_large_videos allow_missing_*
    apply_data_augment class_token_len dataset_config decoder_tp_comm_overlap dynamic_resolution_* enable_fusions eos_id
    force_system_message freeze_LM freeze_ViT freeze_sound_model freeze_sound_projection freeze_vision_projection
    image_tag_type log_model_act_norms log_model_grad_norms no_calculate_per_token_loss num_frames
    online_evaluation_config only_keep_samples_with_img optimize_broadcast packing_* patch_dim pixel_shuffle prompt_path
    radio_* relax_sender_check relax_thinking_trace_check sound_* thumbnail_area_threshold
    tokenizer_keep_history_thinking tokenizer_prompt_format unfreeze_router use_loss_scaling use_mcore_inference
    use_new_dataloader_path use_packed_sequence use_te use_vision_backbone_fp8_arch video_*
"""

# slime's rollouts, rewards, losses and weight updates.
_SLIME = """
    actor_num_gpus_per_node actor_num_nodes advantage_estimator apply_chat_template apply_chat_template_kwargs
    balance_by_flops balance_data buffer_filter_path check_weight_update_equal ci_* colocate
    compute_advantages_and_returns critic_num_gpus_per_node critic_num_nodes custom_advantage_function_path
    custom_config_path custom_convert_samples_to_train_data_path custom_eval_rollout_log_function_path
    custom_generate_function_path custom_loss_function_path custom_megatron_before_log_prob_hook_path
    custom_megatron_before_train_step_hook_path custom_megatron_init_path custom_pg_loss_reducer_function_path
    custom_reward_post_process_path custom_rm_path custom_rollout_log_function_path custom_tis_function_path
    custom_update_weight_post_write_path data_pad_size_multiplier data_source_path debug_rollout_only debug_train_only
    dump_details dynamic_sampling_filter_path enable_mtp_training entropy_coef eps_clip eps_clip_c eps_clip_high eval_*
    fetch_trajectory_retry_times freeze_indexer freeze_params_name_list gamma get_mismatch_metrics group_rm
    hf_checkpoint http_proxy input_key keep_old_actor kl_coef kl_loss_coef kl_loss_type label_key lambd
    load_debug_rollout_data load_debug_rollout_data_subsample load_forge_rollout_data log_correct_samples log_multi_turn
    log_passrate log_probs_chunk_size log_probs_max_tokens_per_gpu log_reward_category loss_mask_type loss_type
    mask_offpolicy_in_partial_rollout max_tokens_per_gpu megatron_config_path megatron_deepgemm_* megatron_server_*
    memory_recorder memory_snapshot_dir memory_snapshot_num_steps metadata_key min_batch_collection_ratio model_name
    multimodal_keys n_samples_per_eval_prompt n_samples_per_prompt normalize_advantages num_critic_only_steps num_epoch
    num_gpus_per_node num_rollout num_steps_per_rollout offload offload_rollout offload_train
    only_train_params_name_list opd_* opsm_delta over_sampling_batch_size partial_rollout prefill_num_servers
    profile_target prompt_data qkv_format qwen_gdn_backend ref_ckpt_step ref_load ref_update_interval release_train
    reset_optimizer_states reward_key rewards_normalization rm_type rm_url rollout_* router_* save_debug_rollout_data
    save_debug_train_data save_hf sglang_* skip_eval_before_train start_rollout_id tb_experiment_name tb_project_name
    teacher_* tis_clip tis_clip_low tool_key train_backend train_env_vars train_memory_margin_bytes true_on_policy_mode
    update_weight_* update_weights_interval use_critic use_distributed_post use_dynamic_batch_size use_fault_tolerance
    use_kl_loss use_opd use_opsm use_rollout_entropy use_rollout_logprobs use_rollout_routing_replay use_routing_replay
    use_slime_router use_stateless_adam use_tensorboard use_tis use_unbiased_kl use_wandb value_clip
"""

# ms-swift's data, losses, rollouts and bookkeeping. An adapter or a classifier's head shows in the tensors.
_SWIFT = """
    adapter_load adapters add_non_thinking_prefix add_version advantage_estimator agent_template aligner_lr
    architectures async_generate attn_impl beta bnb_4bit_* bridge_backend cached_dataset cached_val_dataset calculate_KL
    callbacks center_rewards_coefficient check_model columns completion_length_limit_scope cosine_*
    create_checkpoint_symlink custom_dataset_info custom_register_path data_seed dataset dataset_num_proc
    dataset_shuffle delta desirable_weight device_map disable_auto_column_mapping disable_ignore_empty_think
    download_mode dynamic_sample enable_channel_loss enable_dft_loss enable_npu_model_patch enable_thinking epsilon
    epsilon_high eval_* experts_impl external_plugins f_divergence_type fipo_* freeze_aligner freeze_llm
    freeze_parameters freeze_parameters_ratio freeze_parameters_regex freeze_vit generation_batch_size gkd_logits_topk
    global_world_size gradient_checkpointing_kwargs greater_is_better group_by_length gym_env hf_model_type hqq_axis hub
    hub_token ignore_args_error importance_sampling_level init_strategy initialize_embedding interleave_prob
    is_binary_loss_scale is_multimodal kl_in_reward label_smoothing language_model_only lazy_tokenize
    linear_decoupled_in_proj llm_architectures lmbda load_args load_data_args load_from_cache_file load_safetensors
    local_repo_path local_world_size log_completions log_entropy log_rollout_offpolicy_metrics logging_steps logprobs
    lora_* loss_type manual_gc_steps max_completion_length max_epochs max_length max_memory max_model_len max_new_tokens
    max_pixels max_resample_times max_shard_size max_turns mcore_adapter mcore_model mcore_ref_adapter mcore_ref_model
    megatron_model_meta merge_lora metric_for_best_model mlp_padding_free model model_author model_dir model_info
    model_kwargs model_meta model_name model_revision model_suffix modules_to_save move_model_batches mrl_dims
    multi_turn_scheduler nccl_comm_warmup norm_bbox num_beams num_generations num_generations_eval num_iterations
    num_labels num_microbatches num_train_epochs off_policy_sequence_mask_delta offload_bridge offload_model
    offload_optimizer offload_teacher_model output_dir overlong_filter packing padding_free padding_side
    per_device_generation_batch_size preserve_thinking problem_type real_tau ref_adapter_load ref_adapters ref_model
    ref_model_mixup_alpha ref_model_sync_steps reference_free remove_unused_columns repetition_max_penalty
    repetition_n_grams repetition_penalty report_to response_prefix reward_funcs reward_model reward_model_plugin
    reward_weights rlhf_type rollout_* router_replay_mode rpo_alpha save_missing_weights save_safetensors save_steps
    save_strategy save_total_limit scale_rewards seq_kd sequence_parallel_size sft_alpha shuffle_buffer_size
    skip_megatron_init sleep_level soft_cache_length soft_max_length split_dataset_ratio steps_per_generation stop_words
    stopping_strategy stream streaming strict structured_outputs_regex swanlab_* swift_version sync_ref_model system
    target_modules target_regex task_type tau_neg tau_pos teacher_* temperature template template_backend template_meta
    top_entropy_quantile top_k top_logprobs top_p torch_dtype train_dataloader_shuffle train_type trainable_parameters
    trainable_parameters_regex truncation_strategy tuner_backend tuner_type undesirable_weight use_chat_template
    use_gym_env use_hf use_ray use_rslora use_swift_lora use_vllm val_dataset val_dataset_shuffle vit_* vllm_*
"""

_GROUPS = (
    _PRECISION,
    _PARALLELISM,
    _TRAINING,
    _DATA,
    _OPERATIONS,
    _OF_ABSENT_BLOCKS,
    _UNUSED,
    _BRIDGE_AND_NEMO,
    _MULTIMODAL,
)
# Names such as `epsilon` and `router_*` could mean anything in another trainer's checkpoint.
_OWN_GROUPS = {"slime": _SLIME, "ms-swift": _SWIFT}


def is_harmless(name: str, trainer: str | None = None) -> bool:
    """Names with a leading underscore are a config's private state, such as its process groups."""
    names, prefixes = _entries(trainer)
    return name in names or name.startswith(("_", *prefixes))


@functools.cache
def _entries(trainer: str | None) -> tuple[set[str], list[str]]:
    own = _OWN_GROUPS[trainer] if trainer else ""
    entries = " ".join((*_GROUPS, own)).split()
    return set(entries), [entry.removesuffix("*") for entry in entries if entry.endswith("*")]
