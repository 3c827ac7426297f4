"""A standalone replica at TP 2, across two nodes, driven as verl's async trainers drive it."""

import asyncio
import time
from types import SimpleNamespace

import pytest
import ray
from safetensors.torch import load_file, save_file
from support.tiny_hf import save_tiny
from support.verl_jobs import ROLLOUT, configured
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerManager

import megaroll

PROMPT = [5, 6, 7, 8]
LONG = {"max_tokens": 4000, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    for step in (0, 7):
        save_tiny("qwen3_moe", folder / str(step), seed=step, max_position_embeddings=4096)
    tensors = load_file(folder / "0/model.safetensors")
    (folder / "8").mkdir()
    save_file(dict(list(tensors.items())[1:]), folder / "8/model.safetensors")
    config = configured(
        folder / "0",
        {
            f"{ROLLOUT}.nnodes": 2,
            f"{ROLLOUT}.tensor_model_parallel_size": 2,
            f"{ROLLOUT}.enable_rollout_routing_replay": True,
            f"+{ROLLOUT}.engine_kwargs.megaroll.kv_cache_tokens": 8192,
            f"{ROLLOUT}.checkpoint_engine.backend": "files",
            f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "support.verl_files",
            f"+{ROLLOUT}.checkpoint_engine.engine_kwargs.files.folder": folder,
        },
    )
    ray.init(cluster.address, runtime_env={"py_executable": cluster.py_executable})
    try:
        manager = LLMServerManager.create(config=config)
        (replica,) = manager.get_replicas()
        with megaroll.load(folder / "0") as first, megaroll.load(folder / "7") as later:
            yield SimpleNamespace(manager=manager, replica=replica, engines={0: first, 7: later})
    finally:
        ray.shutdown()


def generate(job, params, prompt=PROMPT, **more):
    return job.replica.server_handle.generate.remote(request_id="", prompt_ids=prompt, sampling_params=params, **more)


def update(job, step):
    return asyncio.gather(*(worker.update_weights.remote(global_steps=step) for worker in job.replica.workers))


def scores(job, step, prompt, tokens):
    return job.engines[step].score([prompt], [tokens])[0].generated_log_probs


async def until_running(job):
    """Requests are admitted in order, so an earlier one has tokens by the time that a later one has finished."""
    for _ in range(2):
        await generate(job, {"max_tokens": 2, "ignore_eos": True})


def test_a_sample_is_the_engines_own(job):
    output = ray.get(generate(job, {"temperature": 0.7, "top_k": 5, "seed": 3, "logprobs": True, "ignore_eos": True}))
    params = {"temperature": 0.7, "top_k": 5, "seed": 3, "ignore_eos": True, "routed_experts": True}
    params = megaroll.SamplingParams(max_tokens=12, logprobs_mode="sampled", **params)
    (expected,) = job.engines[output.extra_fields["global_steps"]].generate([PROMPT], sampling_params=params)
    assert (output.token_ids, output.log_probs) == (expected.generated_tokens, expected.generated_log_probs)
    assert output.routed_experts.tolist() == expected.routed_experts
    assert output.stop_reason == "completed"
    unseeded = ray.get([generate(job, {}) for _ in range(4)])
    assert len({tuple(each.token_ids) for each in unseeded}) == 4


def test_a_bad_request_fails_alone(job):
    good = generate(job, {"ignore_eos": True})
    for bad, cause in (
        (generate(job, {"best_of": 2}), "best_of"),
        (generate(job, {"temperature": -1}), "temperature"),
        (generate(job, {}, prompt=[10**6]), "1000000|1,000,000"),
        (generate(job, {}, prompt=[1] * 5000), "max_length"),
        (generate(job, {}, image_data=["a picture"]), "text model"),
        (generate(job, {}, video_data=["a film"]), "video_data"),
    ):
        with pytest.raises(megaroll.MegarollError, match=cause):
            ray.get(bad)
    assert len(ray.get(good).token_ids) == 12


def test_abort_hold_and_reject(job):
    async def check():
        running = generate(job, LONG)
        await until_running(job)
        await job.replica.abort_all_requests()
        output = await running
        assert output.stop_reason == "aborted" and 0 < len(output.token_ids) < LONG["max_tokens"]
        assert output.log_probs == scores(job, output.extra_fields["global_steps"], PROMPT, output.token_ids)
        assert len(output.routed_experts) == len(PROMPT) + len(output.token_ids) - 1

        held = generate(job, {})
        assert not ray.wait([held], timeout=1)[0]
        await job.replica.resume_generation()
        assert (await held).stop_reason == "completed"

        await job.replica.abort_all_requests(reject_request=True)
        rejected = await generate(job, {})
        assert (rejected.stop_reason, rejected.token_ids) == ("aborted", [])
        await job.replica.resume_generation()

    asyncio.run(check())


def test_requests_wait_during_sleep_and_can_be_aborted(job):
    async def check():
        await job.replica.sleep()
        waiting = generate(job, {})
        assert not ray.wait([waiting], timeout=1)[0]
        await job.replica.abort_all_requests()
        await job.replica.resume_generation()
        waited = generate(job, {})
        await job.replica.wake_up()
        await job.replica.clear_kv_cache()
        assert (await waited).stop_reason == "completed"
        assert (await waiting).stop_reason == "aborted"

    asyncio.run(check())


def test_verls_client_continues_a_sample_across_an_update(job):
    async def check():
        client = job.manager.get_client(FullyAsyncLLMServerClient)
        await update(job, 0)
        sample = asyncio.create_task(client.generate("", prompt_ids=PROMPT, sampling_params=LONG | {"max_tokens": 900}))
        await client.generate("", prompt_ids=PROMPT, sampling_params={"max_tokens": 1})
        await until_running(job)
        await job.replica.abort_all_requests()
        await job.replica.release_kv_cache()
        await update(job, 7)
        await job.replica.resume_kv_cache()
        await job.replica.resume_generation()
        return await sample

    output = asyncio.run(check())
    assert (output.extra_fields["min_global_steps"], output.extra_fields["max_global_steps"]) == (0, 7)
    old, new = (scores(job, step, PROMPT, output.token_ids) for step in (0, 7))
    cut = next(at for at, (ours, theirs) in enumerate(zip(output.log_probs, old, strict=True)) if ours != theirs)
    assert cut > 0 and output.log_probs[cut:] == new[cut:]
    assert len(output.routed_experts) == len(PROMPT) + 900 - 1


def test_a_failed_update_keeps_the_weights_and_their_version(job):
    async def check():
        await update(job, 7)
        with pytest.raises(megaroll.MegarollError, match="missing"):
            await update(job, 8)
        return await generate(job, {"logprobs": True})

    output = asyncio.run(check())
    assert output.extra_fields["global_steps"] == 7
    assert output.log_probs == scores(job, 7, PROMPT, output.token_ids)


def test_requests_fail_when_a_rank_dies(job):
    """It ends the replica, so it comes last."""
    running = generate(job, LONG)
    asyncio.run(until_running(job))
    ray.kill(job.replica.workers[1])
    started = time.monotonic()
    with pytest.raises(megaroll.MegarollError, match="rollout engine has failed"):
        ray.get(running, timeout=120)
    assert time.monotonic() - started < 60
