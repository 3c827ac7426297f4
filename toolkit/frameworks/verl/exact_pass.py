"""verl's `forward_backward_batch` on `rl.log_probs`, which both of our training engines share."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from verl.utils import tensordict_utils as tu
from verl.utils.device import get_device_id
from verl.workers.engine.utils import detach_tree, postprocess_batch_func, prepare_micro_batches

from megaroll import rl
from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.frameworks.verl.images import image_dict
from megaroll.frameworks.verl.settings import refuse


class ExactPass:
    """A mix-in, before verl's engine class."""

    module: list[Any]  # this rank's pipeline chunks
    pass_options: Mapping[str, Any]  # for `rl.log_probs`
    get_data_parallel_group: Callable[[], dist.ProcessGroup]

    def scaled(self, loss: Tensor) -> Tensor:
        """What to call `backward()` on. verl's losses expect the replicas' gradients to be averaged."""
        return loss

    def forward_backward_batch(
        self, data: Any, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        needs_logits = ("calculate_sum_pi_squared", "distillation_use_topk")
        refuse("megaroll's training pass", {name: tu.get_non_tensor_data(data, name, False) for name in needs_logits})
        replicas = self.get_data_parallel_group()
        mask = data["loss_mask"]
        num_tokens = (mask.values() if mask.is_nested else mask).sum().to(get_device_id())
        dist.all_reduce(num_tokens, group=replicas)
        tu.assign_non_tensor(data, batch_num_tokens=num_tokens.item(), dp_size=replicas.size())
        batches, indices = prepare_micro_batches(data, dp_group=replicas, same_micro_num_in_dp=True)
        outputs = []
        for number, batch in enumerate(batches, 1):
            with self._accumulating() if number < len(batches) else contextlib.nullcontext():
                outputs.append(self._run(batch, loss_function, forward_only))
        if not forward_only:
            rl.finalize_grads(self.module)
        return postprocess_batch_func(outputs, indices, data)

    def _accumulating(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for chunk in self.module:
            if hasattr(chunk, "no_sync"):
                stack.enter_context(chunk.no_sync())
        return stack

    def _run(self, batch: Any, loss_function: Callable[..., Any] | None, forward_only: bool) -> dict[str, Any]:
        scores = self._scores(batch)
        if loss_function is None:
            return {"model_output": detach_tree(scores), "loss": 1.0, "metrics": {}}  # verl's placeholder
        replicas = self.get_data_parallel_group()
        loss, metrics = loss_function(model_output=scores, data=batch.to(get_device_id()), dp_group=replicas)
        if not forward_only:
            self.scaled(loss).backward()
        return {"model_output": detach_tree(scores), "loss": loss.item(), "metrics": metrics}

    def _scores(self, batch: Any) -> dict[str, Tensor]:
        """A row for each input token, which scores the next one. Those that score no response token are NaN."""
        sequences = [tokens.tolist() for tokens in batch["input_ids"].unbind()]
        starts = _prompt_lengths(batch)
        has_entropy = bool(tu.get_non_tensor_data(batch, "calculate_entropy", False))
        found = rl.log_probs(
            self.module,
            [tokens[:start] for tokens, start in zip(sequences, starts, strict=True)],
            [tokens[start:] for tokens, start in zip(sequences, starts, strict=True)],
            temperature=_temperature(batch),
            images=_images(batch),
            routed_experts=_routed_experts(batch),
            return_entropy=has_entropy,
            **self.pass_options,
        )
        scores = {}
        for name, values in zip(("log_probs", "entropy"), found if has_entropy else [found], strict=False):
            rows = [pad(each, (start - 1, 1), value=math.nan) for each, start in zip(values, starts, strict=True)]
            scores[name] = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        return scores


def _prompt_lengths(batch: Any) -> list[int]:
    if "prompts" not in batch:  # supervised data, whose loss may take any token
        return [1] * len(batch)
    prompts = batch["prompts"]
    if prompts.is_nested:
        return prompts.offsets().diff().tolist()
    return batch["attention_mask"][:, : prompts.shape[1]].sum(1).tolist()


def _temperature(batch: Any) -> float:
    values = torch.as_tensor(batch["temperature"], dtype=torch.float64).unique().tolist()
    if len(values) > 1:
        raise UnsupportedError("megaroll's training pass takes one temperature for a batch; sample with one.")
    return values[0]


def _images(batch: Any) -> list[Any] | None:
    images = [image_dict(inputs) for inputs in tu.get(batch, "multi_modal_inputs") or ()]
    return images if any(images) else None


def _routed_experts(batch: Any) -> list[Tensor] | None:
    if not tu.get_non_tensor_data(batch, "enable_routing_replay", False):
        return None
    if "routed_experts" not in batch:
        raise InvalidInputError(
            "The rollouts have no routing to replay; set rollout.enable_rollout_routing_replay=True."
        )
    # verl fills in zeros where it has no routes. A real token never has the same expert twice.
    routes = [each.long() for each in batch["routed_experts"].unbind()]
    return [each.masked_fill((each == 0).all(-1, keepdim=True), -1) if each.shape[-1] > 1 else each for each in routes]
