"""Concurrency is shown by calls that can only return if others run meanwhile, never by the clock."""

import asyncio
import pickle
import threading

import pytest
from support import rl_loop, training
from support.command import TIMEOUT
from support.tiny_hf import END_TOKEN

import megaroll
from megaroll import MegarollError, SamplingParams, rl

EIGHT = SamplingParams(n=8, max_tokens=3, seed=0, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with megaroll.load(tiny()) as engine:
        yield engine


def trajectories(engine, environment, **settings):
    rollouts = rl.rollout(engine, [[1, 2]], sampling_params=EIGHT, step=0, environment=environment, **settings)
    return training.trajectories(rollouts.samples)


def test_calls_run_at_once_and_change_no_token(engine):
    in_threads, on_the_loop = threading.Barrier(8), asyncio.Barrier(8)

    def plain(sample):
        in_threads.wait(TIMEOUT)
        return rl_loop.late_plain_replies(sample)

    async def awaited(sample):
        await asyncio.wait_for(on_the_loop.wait(), TIMEOUT)
        return await rl_loop.late_replies(sample)

    expected = trajectories(engine, training.two_more_turns)
    assert trajectories(engine, plain, environment_threads=8) == expected
    assert trajectories(engine, awaited) == expected
    for settings in ({}, {"environment_timeout": TIMEOUT}):  # the barrier is bound to one loop by now
        assert trajectories(engine, lambda sample: awaited(sample), **settings) == expected


def test_no_more_calls_run_than_there_are_threads(engine):
    running, counts, pairs = set(), [], threading.Barrier(2)

    def environment(sample):
        running.add(sample.sample_index)
        pairs.wait(TIMEOUT)
        counts.append(len(running))
        pairs.wait(TIMEOUT)
        running.remove(sample.sample_index)

    trajectories(engine, environment, environment_threads=2)
    assert counts == [2] * 8


def test_generation_goes_on_while_a_call_waits(engine):
    others_ended = threading.Event()

    def environment(sample):
        if sample.prompt_index == 0:
            assert others_ended.wait(TIMEOUT)
        elif len(sample.turns) < 3:
            return [7]
        others_ended.set()

    params = [SamplingParams(max_tokens=1), SamplingParams(max_tokens=9)]
    rollouts = rl.rollout(engine, [[1], [2]], sampling_params=params, environment=environment, environment_threads=2)
    assert [(len(sample.turns), sample.error) for sample in rollouts.samples] == [(1, None), (3, None)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_hangs_or_fails_harms_only_its_sample(engine, is_async):
    released = threading.Event()
    errors = {1: ZeroDivisionError(), 2: SystemExit(), 3: asyncio.CancelledError(), 4: StopIteration()}

    def plain(sample):
        if sample.sample_index == 0:
            released.wait(TIMEOUT)
        if sample.sample_index in errors:
            raise errors[sample.sample_index]
        return training.two_more_turns(sample)

    async def awaited(sample):
        return await asyncio.sleep(TIMEOUT) if sample.sample_index == 0 else plain(sample)

    found = trajectories(engine, awaited if is_async else plain, environment_timeout=1.5)
    released.set()
    assert [each[-1] for each in found[:5]] == ["error"] * 5
    assert found[5:] == trajectories(engine, training.two_more_turns)[5:]


def test_min_groups_leaves_a_call_running_and_the_next_rollout_takes_its_reply(engine):
    released, calls = threading.Event(), []

    def environment(sample):
        calls.append((sample.prompt_index, len(sample.turns)))
        assert sample.finish_reason == "length" and (sample.prompt_index or released.wait(TIMEOUT))
        return training.two_more_turns(sample)

    params = SamplingParams(max_tokens=2, seed=0, ignore_eos=True)
    settings = {"sampling_params": params, "environment": environment, "environment_threads": 2, "step": 0}
    first = rl.rollout(engine, [[1], [2]], min_groups=1, **settings)
    assert first.unfinished[0][0].waiting_after == "length" and len(first.groups) == 1
    with pytest.raises(MegarollError, match="awaits its environment"):
        rl.rollout(engine, [], sampling_params=params, resume=first)
    released.set()
    second = rl.rollout(engine, [], resume=first, **settings)
    assert calls.count((0, 1)) == 1
    from_a_file = rl.rollout(engine, [], resume=pickle.loads(pickle.dumps(first)), **settings)
    assert calls.count((0, 1)) == 2
    assert second.tokens == from_a_file.tokens == rl.rollout(engine, [[1]], **settings).tokens


@pytest.mark.parametrize("ends_its_turn", [False, True])
def test_messages_give_the_templates_text_around_the_sampled_tokens(engine, ends_its_turn):
    tokenizer = engine.text_generation_controller.tokenizer
    letters = [tokenizer.encode(letter)[0] for letter in "The"]
    assert tokenizer.encode("The") != letters  # so tokenizing the turn again would show

    def spell(generated, logits):
        logits[[*letters, END_TOKEN][len(generated)]] = 1e4

    chat, result = [{"role": "user", "content": "why"}], {"role": "tool", "content": "blue"}
    replies = [result, [result, {"role": "user", "content": "and"}], None]
    params = SamplingParams(max_tokens=3 + ends_its_turn, logits_processor=spell)
    (sample,) = rl.rollout(engine, [chat], sampling_params=params, environment=lambda _: replies.pop(0)).samples
    turn = {"role": "assistant", "content": "The"}
    whole = [*chat, turn, result, turn, result, {"role": "user", "content": "and"}, turn]
    expected = tokenizer.apply_chat_template(whole, tokenize=False).removesuffix("<|end|>\n")
    assert tokenizer.decode(sample.prompt_tokens + sample.tokens) == expected + "<|end|>" * ends_its_turn
    sampled = [token for token, own in zip(sample.tokens, sample.mask, strict=True) if own]
    assert sampled == (letters + [END_TOKEN] * ends_its_turn) * 3


@pytest.mark.parametrize("bad", [{"environment_threads": 0}, {"environment_timeout": -1}, {"step": -1}])
def test_bad_arguments(engine, bad):
    with pytest.raises(MegarollError, match=next(iter(bad))):
        rl.rollout(engine, [[1]], sampling_params=EIGHT, environment=print, **bad)
