"""GRPO on SmolLM2 with verl's own trainer: learn to name the largest of three numbers.

python scripts/examples/verl_grpo.py --output verl-run [KEY=VALUE ...]

It writes the data, and becomes `verl.trainer.main_ppo`, to which it passes any KEY=VALUE. verl loads this file again
for the reward. A second run with the same --output resumes the first.
"""

import argparse
import itertools
import os
import random
import re
import sys
from pathlib import Path

import datasets
import torch

# The model continues the sentence itself, without a chat's markers.
TEMPLATE = "'{% for message in messages %}{{ message.content }}{% endfor %}'"


def compute_score(solution_str: str, ground_truth: str, **_: object) -> float:
    return float(re.findall(r"\d+", solution_str)[:1] == [ground_truth])


def write_data(path: Path, triples: list[tuple[int, ...]]) -> None:
    question = "The largest of the numbers {}, {} and {} is"
    rows = [
        {
            "data_source": "largest",
            "prompt": [{"role": "user", "content": question.format(*random.sample(numbers, 3))}],
            "reward_model": {"style": "rule", "ground_truth": str(max(numbers))},
            "extra_info": {"index": index},
        }
        for index, numbers in enumerate(triples)
    ]
    datasets.Dataset.from_list(rows).to_parquet(path)


def settings(args: argparse.Namespace) -> dict[str, object]:
    model, actor, rollout = (f"actor_rollout_ref.{name}" for name in ("model", "actor", "rollout"))
    return {
        "model_engine": "megaroll",
        f"{rollout}.name": "megaroll",
        f"{rollout}.tensor_model_parallel_size": 1,
        f"{rollout}.n": 8,
        f"{rollout}.log_prob_micro_batch_size_per_gpu": 8 * args.prompts,
        f"{rollout}.agent.num_workers": 1,
        f"{model}.path": args.model,
        f"{model}.custom_chat_template": TEMPLATE,
        f"{actor}.ppo_mini_batch_size": args.prompts,
        f"{actor}.ppo_micro_batch_size_per_gpu": 8 * args.prompts,
        f"{actor}.optim.lr": 1e-5,
        f"{actor}.optim.weight_decay": 0,
        "algorithm.adv_estimator": "grpo",
        "data.train_files": args.output / "train.parquet",
        "data.val_files": args.output / "unseen.parquet",
        "data.train_batch_size": args.prompts,
        "data.max_prompt_length": 32,
        "data.max_response_length": 4,
        "data.dataloader_num_workers": 0,
        "data.seed": 0,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": Path(__file__).resolve(),
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
        "trainer.n_gpus_per_node": 1,
        "trainer.logger": "[console,file]",
        "trainer.total_training_steps": args.steps,
        "trainer.test_freq": 6,
        "trainer.save_freq": args.steps,
        "trainer.default_local_dir": args.output / "checkpoints",
        "hydra.run.dir": args.output / "hydra",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="a folder for the data, metrics and checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
    parser.add_argument("--steps", type=int, default=12, help="optimizer steps (default: 12)")
    parser.add_argument("--prompts", type=int, default=32, help="prompts a step, with 8 samples each (default: 32)")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for verl")
    args = parser.parse_args()
    args.output = args.output.resolve()
    args.output.mkdir(parents=True, exist_ok=True)
    random.seed(0)
    triples = random.sample(list(itertools.combinations(range(10, 100), 3)), 4100)
    write_data(args.output / "unseen.parquet", triples[:100])
    write_data(args.output / "train.parquet", triples[100:])

    chosen = settings(args)
    environment = {"VERL_FILE_LOGGER_PATH": str(args.output / "metrics.jsonl"), "RAY_USAGE_STATS_ENABLED": "0"}
    if not torch.cuda.is_available():
        # Ray would give each worker one thread, and start a worker for each CPU that it is told of.
        environment |= {"VERL_PLATFORM": "cpu", "OMP_NUM_THREADS": str(torch.get_num_threads())}
        environment |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
        chosen |= {"trainer.device": "cpu"}
        if "RAY_ADDRESS" not in os.environ:
            chosen |= {"ray_kwargs.ray_init.num_cpus": 16, "+ray_kwargs.ray_init.num_gpus": 1}
    if "RAY_ADDRESS" not in os.environ:
        chosen |= {"+ray_kwargs.ray_init.include_dashboard": False}
    words = [f"{key}={value}" for key, value in chosen.items()]
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *words, *args.overrides]
    os.execve(sys.executable, command, environment | dict(os.environ))


if __name__ == "__main__":
    main()
