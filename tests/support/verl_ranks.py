"""One step of verl's training worker on a fixed batch, without Ray. As a script, it is one rank of that."""

import functools
import json
import sys

import torch
from support.verl_jobs import configured
from verl.utils import tensordict_utils as tu
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss

TEMPERATURE = 0.7
ENTROPY_COEFFICIENT = 0.05
SIZE = 8


def samples():
    """Their lengths differ, and some response tokens are masked, as a tool's are."""
    random = functools.partial(torch.randint, generator=torch.Generator().manual_seed(0))
    for number in range(SIZE):
        length = 3 + number
        yield {
            "prompts": random(300, (2 + number % 3,)),
            "responses": random(300, (length,)),
            "response_mask": random(4, (length,)).clamp(max=1),
            "advantages": torch.full((length,), number - 3.5),
            "old_log_probs": torch.full((length,), -7.0),
        }


def batch(rows, **settings):
    rows = [
        row | {"input_ids": torch.cat([row["prompts"], row["responses"]]), "loss_mask": row["response_mask"]}
        for row in rows
    ]
    nested = {key: torch.nested.as_nested_tensor([row[key] for row in rows], layout=torch.jagged) for key in rows[0]}
    fixed = {"temperature": TEMPERATURE, "calculate_entropy": True, "global_batch_size": SIZE}
    return tu.get_tensordict(nested, fixed | settings)


def actor_config(model, settings):
    settings = {"actor_rollout_ref.actor.entropy_coeff": ENTROPY_COEFFICIENT} | settings
    config = configured(model, settings | {"actor_rollout_ref.actor.optim.total_training_steps": 9}).actor_rollout_ref
    return omega_conf_to_dataclass(config.actor), omega_conf_to_dataclass(config.model)


def new_worker(model, settings):
    actor, model_config = actor_config(model, settings)
    actor.engine.use_dynamic_bsz = False
    actor.engine.micro_batch_size_per_gpu = actor.engine.infer_micro_batch_size_per_gpu = 2
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="language_model",
            model_config=model_config,
            engine_config=actor.engine,
            optimizer_config=actor.optim,
            checkpoint_config=actor.checkpoint,
        )
    )
    worker.reset()
    worker.set_loss_fn(functools.partial(ppo_loss, config=actor))
    return worker


def step(model, settings):
    worker = new_worker(model, settings)
    engine = worker.engine
    output = worker.train_batch(
        batch(list(samples())[engine.get_data_parallel_rank() :: engine.get_data_parallel_size()])
    )
    return None if output is None else {name: output["metrics"][name] for name in ("loss", "grad_norm")}


if __name__ == "__main__":
    print("results", json.dumps([step(sys.argv[1], settings) for settings in json.loads(sys.argv[2])]))
