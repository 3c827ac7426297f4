import pytest
import torch
from support import training
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import MegarollError, SamplingParams, rl

GROUP = SamplingParams(n=3, max_tokens=6, seed=5, temperature=0.7, logprobs_mode="scaled")


@pytest.fixture
def engine(tiny):
    with megaroll.load(tiny()) as engine:
        yield engine


def test_groups_and_their_padded_tensors(engine):
    chat = [{"role": "user", "content": "why"}]
    params = [GROUP, SamplingParams(n=2, max_tokens=2), GROUP, GROUP]
    rollouts = rl.rollout(engine, [[5, 6], "Once upon a time", chat, [999]], sampling_params=params)
    assert [len(group) for group in rollouts.groups] == [3, 2, 3, 3] and not rollouts.unfinished
    assert rollouts.groups[2][0].prompt == chat and "outside the vocabulary" in rollouts.groups[3][0].error
    assert rollouts.token_ids.shape == (11, 6) and rollouts.routed_experts is None
    for row, sample in enumerate(rollouts.samples):
        mask = rollouts.mask[row]
        assert rollouts.prompt_ids[row, rollouts.prompt_mask[row]].tolist() == sample.prompt_tokens
        assert rollouts.token_ids[row, mask].tolist() == sample.tokens
        assert rollouts.log_probs[row, mask].tolist() == sample.log_probs
        assert rollouts.weight_versions[row].tolist() == (mask.long() - 1).tolist()
    assert rl.rollout(engine, [], sampling_params=GROUP).mask.shape == (0, 0)


def test_one_seed_gives_every_sample_its_own_stream_and_a_run_that_repeats(tiny):
    def run():
        with megaroll.load(tiny()) as engine:
            return [tuple(t) for _ in range(2) for t in rl.rollout(engine, [[1], [1]], sampling_params=GROUP).tokens]

    assert run() == run() and len(set(run())) == 12


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 3, "max_batch_tokens": 8, "kv_cache_tokens": 96}])
def test_cutting_and_resuming_changes_no_token(tiny, options):
    def run(min_groups, **options):
        with megaroll.load(tiny("mixtral"), **options) as engine:
            found = training.in_pieces(engine, min_groups, routed_experts=True)
            assert not engine.scheduler.requests and not engine.scheduler.completed_request_pool
            return found

    (whole, one), (pieces, several) = run(None), run(1, **options)
    assert pieces == whole and one == 1 < several


def test_a_partial_group_goes_on_under_the_new_weights(engine, tiny):
    params = [SamplingParams(n=2, max_tokens=size, ignore_eos=True) for size in (3, 30)]
    first = rl.rollout(engine, [[1], [2]], sampling_params=params, min_groups=1)
    ((cut, _),) = first.unfinished
    known = len(cut.tokens)
    assert [sample.prompt for sample in first.samples] == [[1], [1]] and 0 < known < 30 and cut.finish_reason is None
    engine.update_weights(tiny(seed=1))
    second = rl.rollout(engine, [[3]], sampling_params=params[0], resume=first)
    sample = second.samples[0]
    assert [group[0].prompt for group in second.groups] == [[2], [3]] and len(cut.tokens) == known
    assert sample.weight_versions == [0] * known + [1] * (30 - known) and sample.log_probs[:known] == cut.log_probs
    assert sample.log_probs[known:] == engine.score([[2]], [sample.tokens])[0].generated_log_probs[known:]


def test_turns_mask_the_environments_tokens_and_reuse_the_cache(tiny):
    model, reply = rl.training_model(tiny()), " the light of the sun is scattered in the air, and then"
    with megaroll.attach(model) as engine:
        rollouts = rl.rollout(
            engine,
            [list(range(2, 40))],
            sampling_params=GROUP,
            environment=lambda sample: reply if len(sample.turns) <= sample.sample_index else None,
        )
    values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens, temperature=0.7)
    padded = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
    assert torch.equal(padded * rollouts.mask, rollouts.log_probs)
    for replies, sample in enumerate(rollouts.samples):
        given = [token for token, own in zip(sample.tokens, sample.mask, strict=True) if not own]
        assert model.tokenizer.decode(given) == reply * replies and len(sample.turns) == replies + 1
        assert sample.num_cached_tokens >= 32 * replies


def test_an_environment_that_fails_or_never_ends_harms_no_other_sample(tiny):
    def environment(sample):
        return 1 / 0 if sample.sample_index == 2 else [None, [1] * 10][sample.sample_index]

    with megaroll.load(tiny(), max_length=50) as engine:
        rollouts = rl.rollout(engine, [[1]], sampling_params=GROUP, environment=environment)
    ended, endless, failed = rollouts.samples
    assert len(ended.turns) == 1 and endless.finish_reason == "length" and 38 < len(endless.tokens) < 50
    assert "ZeroDivisionError" in failed.error and rollouts.mask.any(1).tolist() == [True, True, False]


def test_routing_is_that_of_transformers(tiny):
    folder, params = tiny("qwen3_moe"), SamplingParams(n=2, max_tokens=5, routed_experts=True)
    with megaroll.load(folder, max_batch_tokens=16) as engine:
        engine.generate([list(range(40))])  # a cached prompt has its routing too
        rollouts = rl.rollout(
            engine, [list(range(40)), [7]], sampling_params=params, environment=training.two_more_turns
        )
    reference = AutoModelForCausalLM.from_pretrained(folder)
    for sample, routed in zip(rollouts.samples, rollouts.routed_experts, strict=True):
        tokens = (sample.prompt_tokens + sample.tokens)[:-1]
        logits = torch.stack(reference(torch.tensor([tokens]), output_router_logits=True).router_logits, dim=1)
        assert routed[: len(tokens)].tolist() == logits.topk(3).indices.sort().values.tolist()
        assert (routed[len(tokens) :] == -1).all()


@pytest.mark.parametrize("bad", [{"min_groups": 0}, {"resume": []}, {"environment": 3}, {"sampling_params": {}}])
def test_bad_arguments(engine, bad):
    with pytest.raises(MegarollError, match=next(iter(bad))):
        rl.rollout(engine, [[1]], **{"sampling_params": GROUP} | bad)


def test_resumed_tokens_are_checked_as_a_prompts_are(engine):
    params = [SamplingParams(n=2, max_tokens=size, ignore_eos=True) for size in (3, 30)]
    first = rl.rollout(engine, [[1], [2]], sampling_params=params, min_groups=1)
    first.unfinished[0][0].tokens[0] = 999  # as a model with a larger vocabulary might have sampled
    bad, good = rl.rollout(engine, [], sampling_params=GROUP, resume=first).samples
    assert "999 is outside the vocabulary" in bad.error and good.finish_reason == "length"


def test_a_stop_string_before_min_tokens_does_not_end_a_resumed_sample(engine):
    greedy = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
    letter = engine.text_generation_controller.tokenize_prompt("a")[0]
    params = SamplingParams(**greedy, min_tokens=20, stop="a", logit_bias={letter: 100})
    first = rl.rollout(engine, [[1], [2]], sampling_params=[SamplingParams(max_tokens=3), params], min_groups=1)
    assert 0 < len(first.unfinished[0][0].tokens) < 20
    (resumed,) = rl.rollout(engine, [], sampling_params=GROUP, resume=first).samples
    assert resumed.turns == ["a" * 20]
