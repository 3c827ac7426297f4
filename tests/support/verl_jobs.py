"""Small jobs of verl's own trainer. verl also loads this file, for the reward."""

import json
import os
import subprocess

import datasets

TIMEOUT = 900
MEGATRON = "actor_rollout_ref.actor.megatron"
ROLLOUT = "actor_rollout_ref.rollout"
SETTINGS = {
    "model_engine": "megaroll",
    f"{ROLLOUT}.name": "megaroll",
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
    f"{ROLLOUT}.n": 4,
    f"{ROLLOUT}.temperature": 0.7,
    f"{ROLLOUT}.dtype": "auto",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 4,
    f"{ROLLOUT}.agent.num_workers": 1,
    f"+{ROLLOUT}.engine_kwargs.megaroll.kv_cache_tokens": 2048,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 2,
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 2,
    "actor_rollout_ref.actor.optim.lr": 0.003,
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 4,
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 2,
    "data.max_prompt_length": 96,
    "data.max_response_length": 12,
    "data.dataloader_num_workers": 0,
    "reward.num_workers": 1,
    "reward.custom_reward_function.path": __file__,
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu",
    "trainer.nnodes": 1,
    "trainer.n_gpus_per_node": 1,
    "trainer.logger": "[file]",
    "trainer.val_before_train": False,
    "trainer.total_training_steps": 2,
}


def compute_score(solution_str, **_):
    """Samples of a random model differ in it, so that every step has a gradient."""
    return sum(map(ord, solution_str)) % 101 / 100


def row(number, content=None, **more):
    prompt = [{"role": "user", "content": content or "Once upon a time" + " there was" * (number % 3)}]
    reward = {"style": "rule", "ground_truth": ""}
    return {"prompt": prompt, "data_source": "story", "reward_model": reward, "extra_info": {"index": number}, **more}


def overrides(model, settings):
    every = SETTINGS | {"actor_rollout_ref.model.path": model} | settings
    return [f"{key}={value}" for key, value in every.items()]


def train(cluster, folder, model, settings, rows=None):
    """Run `verl.trainer.main_ppo`, and return its metrics by step."""
    data = folder / "data.parquet"
    datasets.Dataset.from_list(rows or [row(number) for number in range(6)]).to_parquet(data)
    settings = {
        "data.train_files": data,
        "data.val_files": data,
        "ray_kwargs.ray_init.runtime_env.py_executable": repr(cluster.py_executable),
        "+ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH": folder / "metrics.jsonl",
        "+ray_kwargs.ray_init.runtime_env.env_vars.HF_DATASETS_CACHE": folder / "datasets",
        "trainer.default_local_dir": folder / "checkpoints",
    } | settings
    command = [*cluster.python, "-m", "verl.trainer.main_ppo", *overrides(model, settings)]
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    with (log := folder / "verl.log").open("w") as out:
        done = subprocess.run(command, cwd=folder, env=environment, stdout=out, stderr=out, timeout=TIMEOUT)
    assert done.returncode == 0, log.read_text()[-6000:]
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["data"] for line in lines}


def configured(model, settings):
    """The config that those jobs have, for tests of their parts."""
    import hydra
    import verl  # noqa: F401  It loads the plug-in.

    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", overrides(model, settings))
