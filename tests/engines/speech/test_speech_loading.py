"""What is refused when a speech model is loaded, and what cannot be done with one."""

import json
import os
import shutil

import pytest
import torch
from support.tiny_speech import SMALL, bits, frames_only, lasting

import megaroll
from megaroll import LoRARequest, MegarollError, SamplingParams, SpeechParams, VoiceReference, rl
from megaroll.checkpoints import hub
from megaroll.evaluation.model import Model

ALPHA = "decoder.model.5.alpha"


@pytest.fixture
def folder(talker, tmp_path):
    return shutil.copytree(talker, tmp_path / "model")


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"text_config": {"use_moe": True}}, "use_moe=True in text_config"),
        ({"audio_decoder_config": {"attention_qkv_bias": True}}, "attention_qkv_bias"),
        ({"audio_decoder_config": {"dim": 32}}, "dim in audio_decoder_config"),
        ({"audio_decoder_config": {"n_layer": 1}}, "unused: audio_decoder.layers.1"),
        ({"text_config": {"n_layer": 3}}, "missing: text_model.model.layers.2"),
        ({"text_config": {"rope_base": None}}, "lacks rope_base"),
        ({"semantic_start_token_id": 260}, "one for each of the 41 codes"),
        ({"eos_token_id": 5}, "as token 5"),
        ({"n_layer": 5}, "Unknown config override"),
    ],
    ids=str,
)
def test_settings_are_refused_by_name(talker, overrides, cause):
    with pytest.raises(MegarollError, match=cause):
        megaroll.load(talker, config_overrides=overrides, **SMALL)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(ALPHA), f"lacks the tensor {ALPHA}"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown tensor extra"),
        (lambda tensors: tensors.update({ALPHA: torch.ones(1, 3, 1)}), "codec.pth is damaged"),
        (lambda tensors: tensors[ALPHA].fill_(torch.nan), "NaN"),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if ".quantizers.8." in name], "makes 10 codes"),
    ],
)
def test_a_wrong_codec_is_refused(folder, change, cause):
    change(tensors := torch.load(folder / "codec.pth"))
    torch.save(tensors, folder / "codec.pth")
    with pytest.raises(MegarollError, match=cause):
        megaroll.load(folder, **SMALL)


def test_a_missing_or_cut_codec_is_refused(folder):
    os.truncate(folder / "codec.pth", 1000)
    with pytest.raises(MegarollError, match=r"codec\.pth is damaged"):
        megaroll.load(folder)
    (folder / "codec.pth").unlink()
    with pytest.raises(MegarollError, match=r"codec\.pth is missing"):
        megaroll.load(folder)


def test_a_training_run_s_codec_is_read_and_its_code_is_not_run(folder, new):
    class Surprise:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    tensors = torch.load(folder / "codec.pth") | {"quantizer.pre_module.freqs_cis": torch.ones(2)}
    tensors = {f"generator.{name}": tensor for name, tensor in tensors.items()} | {"discriminator.w": torch.ones(2)}
    torch.save({"state_dict": tensors, "more": Surprise()}, folder / "codec.pth")
    with megaroll.load(folder, dtype="float32", **SMALL) as engine:
        assert (engine.decode_audio([[3]] * 10) == new().decode_audio([[3]] * 10)).all()
        assert bits(frames_only(engine, ["Hi."], [lasting(3)])) == bits(frames_only(new(), ["Hi."], [lasting(3)]))
    assert not (folder / "ran").exists()


def test_a_hub_model_s_codec_is_fetched_too(talker, tmp_path, monkeypatch):
    def download(name, files, revision=None):
        for file in (path for pattern in files for path in talker.glob(pattern)):
            shutil.copy(file, tmp_path)
        return tmp_path

    monkeypatch.setattr(hub, "download", download)
    monkeypatch.setattr(hub, "cached", lambda *_: tmp_path)
    for _ in range(2):  # the second time, as after a download that was cut short
        with megaroll.load("someone/speech", **SMALL) as engine:
            assert isinstance(engine, megaroll.SpeechEngine)
        (tmp_path / "codec.pth").unlink()
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "fish_qwen3_omni"


def test_calls_that_cannot_apply(new, talker, tiny):
    engine = new()
    with megaroll.load(tiny(), kv_cache_tokens=64) as text:
        calls = {
            "scores no text": lambda: engine.score("a", "b"),
            "takes no adapters": lambda: engine.add_lora(LoRARequest("a", 1, "a")),
            "must be SpeechParams": lambda: engine.generate("a", sampling_params=SamplingParams()),
            "must be SamplingParams": lambda: text.generate("a", sampling_params=SpeechParams()),
            "2 references for 1 texts": lambda: engine.generate("a", references=[None, None]),
            "must be a VoiceReference": lambda: engine.generate("a", references="voice.wav"),
            "either audio or codes": lambda: VoiceReference("a"),
            "transcript": lambda: VoiceReference("", "voice.wav"),
            "cannot use speculation": lambda: new(speculation=True),
            "temperature 0": lambda: SpeechParams.greedy(temperature=1),
            "a text engine": lambda: megaroll.TextEngine(engine.text_generation_controller),
            "loaded speech model": lambda: megaroll.SpeechEngine(text.text_generation_controller),
            "speech model, which rl.rollout": lambda: rl.rollout(engine, "a", sampling_params=SpeechParams()),
            "speech model, which rl.training_model": lambda: rl.training_model(talker),
            "speech model, which a trainer": lambda: megaroll.attach(engine.model),
            "speech model, which evaluation": lambda: Model(engine),
            "another model": lambda: engine.update_weights(tiny()),
        }
        for cause, call in calls.items():
            with pytest.raises(MegarollError, match=cause):
                call()
    assert engine.generate([]) == []
