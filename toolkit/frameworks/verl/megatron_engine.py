"""`model_engine=megaroll_megatron`: verl's Megatron engine, whose forward and backward pass are megaroll's.

The model, the distributed optimizer, offloading and checkpoints stay verl's.
"""

from typing import Any

from torch import Tensor
from verl.workers.engine.base import EngineRegistry
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from megaroll.base.errors import UnsupportedError
from megaroll.frameworks.verl.checkpoint_engine import LiveWeights
from megaroll.frameworks.verl.exact_pass import ExactPass
from megaroll.frameworks.verl.settings import refuse, vocab_size_of


@EngineRegistry.register(model_type="language_model", backend="megaroll_megatron", device=["cpu", "cuda"])
class ExactMegatronEngine(ExactPass, MegatronEngineWithLMHead):
    def initialize(self) -> None:
        model = self.model_config
        unsupported = {"model.mtp.enable": model.mtp.enable, "model.lora.rank": model.lora.get("rank")}
        refuse("model_engine=megaroll_megatron", unsupported)
        super().initialize()
        if not self.engine_config.forward_only:
            _check_training(self.tf_config)
        recompute = self.tf_config.recompute_granularity == "full"
        self.pass_options = {"recompute": recompute, "vocab_size": vocab_size_of(model)}

    def scaled(self, loss: Tensor) -> Tensor:
        if self.tf_config.calculate_per_token_loss:  # Megatron then sums the replicas' gradients
            loss = loss / self.get_data_parallel_size()
        return self.optimizer.scale_loss(loss)

    def get_per_tensor_param(self, **options: Any) -> tuple[LiveWeights, Any]:
        pairs, peft_config = super().get_per_tensor_param(**options)
        return LiveWeights(self.module, iter(pairs)), peft_config

    def _maybe_enable_fused_kernels(self) -> None:
        """They would replace a forward pass that we never call, and ours keeps no whole logits either."""


def _check_training(config: Any) -> None:
    """Refuse what Megatron's own pass would add to a step."""
    balancing = config.moe_router_load_balancing_type
    coefficients = config.moe_aux_loss_coeff
    has_experts = bool(config.num_moe_experts)
    balances = balancing not in ("none", ["none"])
    is_weighted = any(coefficients) if isinstance(coefficients, list) else coefficients
    for name, is_used in {
        "moe_aux_loss_coeff": has_experts and balances and is_weighted,
        "moe_z_loss_coeff": has_experts and config.moe_z_loss_coeff,
        "moe_router_bias_update_rate": config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate,
    }.items():
        if is_used:
            raise UnsupportedError(
                f"model_engine=megaroll_megatron does not apply {name}; set it to 0 in override_transformer_config."
            )
