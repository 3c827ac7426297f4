"""What the server and the router share. Nothing here imports torch, and this file needs no extra."""

# These routes change what every client gets, so they are off until the operator turns them on.
CONTROL_ROUTES = (
    "/pause",
    "/resume",
    "/sleep",
    "/wake_up",
    "/reset_prefix_cache",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/abort_request",
    "/pause_generation",
    "/continue_generation",
    "/flush_cache",
    "/update_weights_from_disk",
    "/reset_encoder_cache",
    "/release_memory_occupation",
    "/resume_memory_occupation",
)
# Control routes that a router does not pass on, since a trainer says something else to each server.
TRANSFER_ROUTES = (
    "/init_weights_update_group",
    "/destroy_weights_update_group",
    "/begin_weight_update",
    "/update_weights_from_distributed",
    "/end_weight_update",
    "/update_weight_version",
    "/update_weights_from_sender",
)
MAX_BODY_BYTES = 32 << 20
DRAIN_SECONDS = 25.0  # torchrun and Kubernetes kill a process 30 seconds after SIGTERM
