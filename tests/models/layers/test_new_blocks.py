"""Blocks that a test defines run everywhere, with no edit to the source. tests/ops/cuda has them on Triton."""

import pytest
import torch
from support import forked, new_blocks
from support.new_blocks import build, engine_of, plain_log_probs, sample, training_log_probs

import megaroll
from megaroll import rl
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.stages import factory
from megaroll.models.stages.cpu import CpuStage


@pytest.fixture(scope="module")
def random_model(tiny):
    return new_blocks.random_model(tiny())


@pytest.fixture(scope="module")
def model(random_model):
    return build(random_model[0])


@pytest.fixture(scope="module")
def samples(model):
    assert type(factory.new_stage(model, factory.StageOptions(1, 16))) is CpuStage
    with engine_of(model) as engine:
        return sample(engine)


def test_the_fast_path_matches_plain_torch(random_model, samples):
    checkpoint, tensors = random_model
    for prompt, tokens, log_probs in samples:
        expected = plain_log_probs(checkpoint.architecture, tensors, prompt, tokens)
        assert log_probs == pytest.approx(expected.tolist(), abs=2e-5)


def test_chunks_preemption_and_the_autograd_executor_change_no_bit(model, samples, monkeypatch):
    with engine_of(model, block_size=3, max_batch_tokens=4, kv_cache_tokens=30) as cramped:
        assert sample(cramped) == samples
    monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
    with engine_of(model) as general:
        assert sample(general) == samples


def test_the_training_pass_has_the_rollouts_bits_and_plain_torchs_gradients(random_model, samples):
    checkpoint, tensors = random_model
    trained = build(checkpoint, training=True)
    values = training_log_probs(trained, samples)
    assert [each.tolist() for each in values] == [log_probs for _, _, log_probs in samples]

    torch.cat(values).sum().backward()
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in tensors.items()}
    sum(plain_log_probs(checkpoint.architecture, leaves, *each[:2]).sum() for each in samples).backward()
    gradients = {name: parameter.grad for name, parameter in trained.named_parameters()}
    torch.testing.assert_close(gradients, {name: leaf.grad for name, leaf in leaves.items()}, atol=2e-4, rtol=1e-3)

    with megaroll.attach(trained, kv_cache_tokens=512) as attached:
        assert sample(attached) == samples


def test_megatrons_entry_point_runs_them_too(random_model, samples):
    prompt, tokens, log_probs = samples[0]
    ids = torch.tensor([prompt + tokens])
    logits = build(random_model[0], training=True)(ids, torch.arange(ids.shape[1])[None], None)
    found = logits[0, len(prompt) - 1 : -1].log_softmax(-1).gather(1, ids[0, len(prompt) :, None])
    assert found[:, 0].tolist() == pytest.approx(log_probs, abs=1e-5)


def test_they_are_sharded_as_they_say(tiny, samples, tmp_path):
    layouts = [{"tensor_parallel": 2}, {"tensor_parallel": 4}, {"pipeline_parallel": 4}]  # one stage has no cache
    jobs = {str(layout): (*layout.values(), new_blocks.on_ranks, tiny(), layout) for layout in layouts}
    for name, ranks in forked.run(tmp_path, jobs).items():
        assert ranks == [(samples, [log_probs for _, _, log_probs in samples])] * len(ranks), name


def test_each_layer_pays_for_its_own_cache(model):
    shapes = [(state.num_groups, state.key_size, state.value_size) for state in model.states]
    assert shapes == [(2, 16, 16), (4, 8, 8), (2, 16, 16)]
    stage = factory.new_stage(model, factory.StageOptions(num_blocks=8, block_size=16))
    assert sum(cache.pages.nbytes for cache in stage.cache.caches) == 8 * 16 * model.cache_bytes_per_token


def test_a_saved_run_keeps_its_blocks(random_model, samples, tmp_path):
    rl.save_checkpoint(build(random_model[0], training=True), tmp_path, 1)
    saved = open_checkpoint(tmp_path)
    assert saved.architecture == random_model[0].architecture
    with engine_of(build(saved)) as engine:
        assert sample(engine) == samples
