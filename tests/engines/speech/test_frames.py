"""Frames are those of transformers' models, and depend on nothing but the weights, the prompt and the seed."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.tiny_speech import (
    CODES,
    END,
    FIRST,
    SMALL,
    Reference,
    bits,
    frames_only,
    lasting,
    never_ending,
    save_tiny_speech,
    voice,
)

import megaroll
from megaroll import MegarollError, SpeechParams, VoiceReference
from megaroll.models.compat import GPTModel
from megaroll.models.stages import factory
from megaroll.models.stages.cpu import CpuStage
from megaroll.models.stages.stage import Stage

TEXTS = [f"Text number {number}{'!' * 5 * number}" for number in range(6)]
VOICES = [None, voice(0), voice(1, 37), voice(0), None, voice(2, 1)]
PARAMS = [SpeechParams(seed=seed, max_frames=9 + 5 * seed, temperature=0.6 + seed / 5) for seed in range(6)]


def mixed(engine):
    return frames_only(engine, TEXTS, PARAMS, VOICES)


def test_log_probs_and_later_codes_are_those_of_transformers(new, speaker):
    engine, reference = new(ends=True), Reference(speaker)
    assert isinstance(engine.model, GPTModel) and isinstance(engine.model.audio_decoder, GPTModel)
    results = engine.generate(TEXTS, references=VOICES, sampling_params=PARAMS)
    assert {result.finish_reason for result in results} >= {"stop", "length"}
    for result, given in zip(results, VOICES, strict=True):
        slow, fast = reference.logits(result, given)
        drawn = [CODES if token == END else token - FIRST for token in result.generated_tokens]
        np.testing.assert_allclose(result.generated_log_probs, slow.log_softmax(1)[range(len(drawn)), drawn], atol=1e-4)
        best, found = fast.log_softmax(2).max(2), np.array(result.frame_log_probs)
        assert [frame[1:] for frame in result.frames] == best.indices.tolist()
        np.testing.assert_allclose(found[:, 1:], best.values, atol=1e-4)
        assert found[:, 0].tolist() == result.generated_log_probs[: len(found)]
        assert json.loads(json.dumps(result.serialize()))["frames"] == result.frames


def test_the_prompt(new):
    engine = new()
    given = VoiceReference("Said.", codes=[[3, 4]] + [[0, 0]] * 9)
    results = engine.generate(["Hi.", "Hi."], references=[None, given], sampling_params=lasting(1))
    plain, cloned = (engine.text_generation_controller.detokenize(each.prompt_tokens, False) for each in results)
    start = "<|im_start|>system\nconvert the provided text to speech"
    end = "<|im_end|>\n<|im_start|>user\n<|speaker:0|>Hi.<|im_end|>\n<|im_start|>assistant\n<|voice|>"
    middle = " reference to the following:\n\nText:\n<|speaker:0|>Said.\n\nSpeech:\n<|semantic:3|><|semantic:4|>"
    assert (plain, cloned) == (start + end, start + middle + end)


def test_a_seeded_request_has_the_same_bits_alone_and_in_any_batch(new):
    alone = new(ends=True, prefix_caching=False)
    each = zip(TEXTS, VOICES, PARAMS, strict=True)
    expected = bits(frames_only(alone, [text], [params], given)[0] for text, given, params in each)
    assert len({len(frames) for _, _, frames, *_ in expected}) > 3  # some end while others go on
    assert bits(mixed(new(ends=True))) == expected
    for options in ({"max_batch_tokens": 7, "block_size": 4}, {"max_batch_size": 2, "prefix_caching": False}):
        engine = new(ends=True, **options)
        assert bits(mixed(engine)) == bits(mixed(engine)) == expected


def test_the_fused_path_has_the_general_one_s_bits(new, monkeypatch):
    engine = new()
    assert type(engine._driver.loop.runner._fast.stage) is CpuStage
    monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
    general = new()
    runner, call = general._driver.loop.runner, (TEXTS[:2], [lasting(3), lasting(4)], voice())
    assert type(runner.stage) is type(runner._fast.stage) is Stage
    assert bits(frames_only(general, *call)) == bits(frames_only(engine, *call))


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_are_computed_again_from_their_frames(new, caching):
    call = TEXTS[:4], [lasting(40, seed) for seed in range(4)]
    tight = new(kv_cache_tokens=260, block_size=4, prefix_caching=caching)
    assert bits(frames_only(tight, *call)) == bits(frames_only(new(), *call))
    assert tight.scheduler.num_preemptions > 0


def test_a_repeated_voice_comes_from_the_cache_and_other_residual_codes_do_not(new):
    engine, first = new(block_size=4), voice(0, 40)
    other = VoiceReference(first.text, codes=first.codes.copy())
    other.codes[9, -1] = (other.codes[9, -1] + 1) % CODES
    runs = [("One.", first), ("Two.", copy.deepcopy(first)), ("Two.", other)]
    cold, warm, changed = (engine.generate(t, references=r, sampling_params=lasting(3))[0] for t, r in runs)
    start = next(place for place, token in enumerate(cold.prompt_tokens) if token >= FIRST)
    assert (cold.num_cached_tokens, changed.prompt_tokens) == (0, warm.prompt_tokens)
    assert warm.num_cached_tokens >= start + 40 > start >= changed.num_cached_tokens
    fresh = new(prefix_caching=False).generate(["Two."] * 2, references=[first, other], sampling_params=lasting(3))
    assert bits([warm, changed]) == bits(fresh) and warm.frame_log_probs != changed.frame_log_probs


def test_the_keys_of_generated_frames_cover_every_codebook(tmp_path):
    """Another fast transformer gives other later codes, which a request from before the update keeps."""

    def one_token(tensors):  # so that the tokens alone cannot tell two requests apart
        tensors["text_model.model.norm.weight"].fill_(1e-30)
        tensors["text_model.model.embeddings.weight"][[END, *range(FIRST, FIRST + CODES)]] = 0.1

    folder = save_tiny_speech(tmp_path, change=one_token)
    weights = load_file(folder / "model.safetensors")
    weights["audio_decoder.output.weight"] = weights["audio_decoder.output.weight"].roll(1, 0)
    with megaroll.load(folder, block_size=4, **SMALL) as engine:
        params, scheduler = SpeechParams.greedy(max_frames=12), engine.scheduler
        ids = [scheduler.add_request("Hi.", inference_parameters=params)]
        for _ in range(3):
            engine.step()
        engine.update_weights(weights)
        ids.append(scheduler.add_request("Hi.", inference_parameters=params))
        old, young = map(scheduler.sequence, ids)
        engine.run_engine()
    assert old.tokens == young.tokens and old.request.frames[0] != young.request.frames[0]
    shared = len(old.request.prompt_tokens) // 4
    assert old.keys[:shared] == young.keys[:shared] and len(old.keys) > shared + 1
    assert not {*old.keys[shared:]} & {*young.keys[shared:]}


@pytest.mark.parametrize("kind", ["folder", pytest.param("megatron names", marks=pytest.mark.heavy)])
def test_a_weight_update_goes_on_from_the_frames_so_far(talker, tmp_path, kind):
    later = save_tiny_speech(tmp_path, seed=1, change=never_ending)
    with megaroll.load(talker, **SMALL) as engine, megaroll.load(later, **SMALL) as other:
        sources = {"stored names": load_file(later / "model.safetensors"), "megatron names": other.model.state_dict()}
        number = engine.scheduler.add_request("Hi.", None, voice(), lasting(8))
        for _ in range(3):
            engine.step()
        engine.sleep(level=2)
        engine.update_weights(sources.get(kind, later))
        engine.wake()
        engine.run_engine()
        result = engine.scheduler.completed_request_pool.pop(number)
        assert result.weight_versions == [0] * 3 + [1] * 5
        slow, fast = Reference(later).logits(result, voice())
        first = slow.log_softmax(1)[range(8), [frame[0] for frame in result.frames]]
        np.testing.assert_allclose(result.generated_log_probs[3:], first[3:], atol=1e-4)
        assert [frame[1:] for frame in result.frames[3:]] == fast.argmax(2)[3:].tolist()
        engine.update_weights(talker)  # and while awake
        other.update_weights(talker)
        call = ["Hi."], [lasting(3)]
        assert bits(frames_only(engine, *call)) == bits(frames_only(other, *call))
        assert frames_only(other, *call, voice())[0].frames == result.frames[:3]


def test_the_end_token_is_no_frame_and_never_reaches_the_codec(new, decoded):
    engine = new(ends=True)
    params = [SpeechParams(seed=seed, temperature=3, top_p=1, max_frames=3) for seed in range(120)]
    tried = zip(frames_only(engine, ["Hello."] * 120, params), params, strict=True)
    params = list({(len(result.frames), result.finish_reason): each for result, each in tried}.values())
    results = engine.generate(["Hello."] * len(params), sampling_params=params)
    silent = [result for result in results if result.generated_tokens == [END]]
    spoken = [result for result in results if result.frames]
    assert (
        silent
        and len(silent) + len(spoken) == len(params)
        and {each.finish_reason for each in spoken} == {"stop", "length"}
    )
    for result in silent:
        assert (result.finish_reason, result.audio) == ("error", None) and "before its first frame" in result.error
    for result in spoken:
        ending = [END] if result.finish_reason == "stop" else []
        assert result.generated_tokens == [FIRST + frame[0] for frame in result.frames] + ending
        assert (len(result.frames) == 3) == (result.finish_reason == "length")
        assert len(result.audio) == 2048 * len(result.frames) and np.max(result.frames) < CODES
    assert decoded == [result.frames for result in spoken]


def test_the_context_s_end_gives_length_too(new):
    fitting, long = new(max_length=90).generate(["Hi.", "Hi." * 30], sampling_params=lasting(2048))
    assert (fitting.finish_reason, len(fitting.prompt_tokens + fitting.frames)) == ("length", 90)
    assert long.finish_reason == "error" and "max_length is 90" in long.error


def test_a_prefill_chunk_that_is_not_the_last_changes_no_decoding_state(new):
    engine = new(max_batch_tokens=8)
    request = engine.scheduler.requests[engine.scheduler.add_request("Hi.", None, voice(), lasting(2))]

    def state():
        return copy.deepcopy((request.serialize(), request.decoding))

    before = state()
    for _ in range((len(request.prompt_tokens) - 1) // 8):
        engine.step()
        assert state() == before
    engine.step()
    assert len(request.frames) == 1
    engine.run_engine()
    engine.scheduler.completed_request_pool.clear()
    assert bits([request]) == bits(frames_only(new(), ["Hi."], [lasting(2)], voice()))


def test_random_traffic_in_a_tiny_cache(new):
    engine, calm, chance = new(kv_cache_tokens=136, block_size=2, max_batch_tokens=61), new(), []
    generator, scheduler = random.Random(0), engine.scheduler
    for seed in range(120):
        if generator.random() < 0.2:
            params = lasting(generator.randint(1, 30), seed % 4)
            chance.append((generator.choice(TEXTS[:2]), None, None, params))
            scheduler.add_request(*chance[-1])
        if scheduler.requests and generator.random() < 0.08:
            engine.abort(generator.choice(list(scheduler.requests)))
        engine.step()
    engine.run_engine()
    results = [scheduler.completed_request_pool.pop(number) for number in sorted(scheduler.completed_request_pool)]
    assert scheduler.num_preemptions and "abort" in {result.finish_reason for result in results}
    texts, _, _, params = zip(*chance, strict=True)
    for result, whole in zip(results, frames_only(calm, texts, params), strict=True):
        count = len(result.frames) if result.finish_reason == "abort" else None
        assert result.frame_log_probs == whole.frame_log_probs[:count] and result.frames == whole.frames[:count]


@pytest.mark.parametrize("table", ["codebook_embeddings", "embeddings"])
def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path, new, table):
    call = ["Hi."] * 12, [lasting(2, seed) for seed in range(12)]
    healthy = frames_only(new(), *call)
    code = healthy[0].frames[0][0]

    def poison(tensors):
        never_ending(tensors)
        tensors[f"audio_decoder.{table}.weight"][code] = torch.nan

    with megaroll.load(save_tiny_speech(tmp_path, change=poison), max_batch_size=3, **SMALL) as engine:
        results = frames_only(engine, *call)
    fed = [np.array(each.frames)[:, :-1] if table == "embeddings" else each.frames[0][:1] for each in healthy]
    hit = [bool(np.isin(code, codes)) for codes in fed]
    assert ["NaN" in (result.error or "") for result in results] == hit and not all(hit)
    assert all(bits([a]) == bits([b]) for a, b, bad in zip(results, healthy, hit, strict=True) if not bad)


def test_the_lower_level_takes_tokens(new):
    engine = new()
    tokens, encoded = engine.text_generation_controller.tokenize_prompt("Hi.", voice())
    add = engine.scheduler.add_request
    ids = [add("Hi.", tokens, each, lasting(3)) for each in (encoded, None)]
    engine.run_engine()
    good, bad = (engine.scheduler.completed_request_pool.pop(each) for each in ids)
    (whole,) = engine.generate("Hi.", references=voice(), sampling_params=lasting(3))
    assert bits([good]) == bits([whole]) and "take both from tokenize_prompt" in bad.error
    assert good.audio is None and np.array_equal(engine.decode_audio(np.transpose(good.frames)), whole.audio)
    with pytest.raises(MegarollError, match="second result of tokenize_prompt"):
        add("Hi.", tokens, voice())
