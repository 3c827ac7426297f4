"""No key of a config.json is ignored by default, and what people add to one by hand is not misread."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import tiny_hf, tiny_vlm
from support.checkpoint_runs import PROMPT, assert_matches, greedy
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.modeling_rope_utils import RopeParameters

from megaroll import rl
from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError
from megaroll.checkpoints import hub
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.huggingface import keys, vision
from megaroll.checkpoints.huggingface.config import VISION_FAMILIES
from megaroll.checkpoints.huggingface.families import FAMILIES
from megaroll.checkpoints.huggingface.reader import read_config
from megaroll.checkpoints.source import open_checkpoint

SPEECH = Path(__file__).parents[3] / "shared" / "fixtures" / "speech_s2"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
REFUSED_VALUES = {"per_layer_config": {"0": {"initializer_range": 0.5}}, "attn_logit_softcapping": 9.0, "clip_qkv": 9.0}
REFUSED_VALUES["sliding_window"] = 8
TABLES = {name: keys.BY_MODEL_TYPE[name] for name in (*FAMILIES, *VISION_FAMILIES)} | {
    name: keys.TOWER for name in vision._TOWERS if "vision" in name
}


def keys_of_class(model_type):
    config = CONFIG_MAPPING[getattr(FAMILIES.get(model_type), "config_type", None) or model_type]
    return {*config().to_dict(), *(field.name for field in dataclasses.fields(config)), *config.attribute_map}


def edited(source, folder, **changes):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    settings = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


def transformers_log_probs(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return lambda tokens: model(torch.tensor([tokens]), return_dict=True).logits[0].detach().log_softmax(-1)


@pytest.mark.parametrize("model_type", TABLES)
def test_every_key_of_the_installed_transformers_has_one_class(model_type):
    table = TABLES[model_type]
    assert not {key for key in keys_of_class(model_type) if key not in table}
    assert len(table.read | table.refused | table.harmless) == len(table.read) + len(table.refused) + len(
        table.harmless
    )


def test_every_rope_parameter_has_a_class():
    assert not {key for key in RopeParameters.__annotations__ if key not in keys.ROPE}


def other_value(value):
    if isinstance(value, bool):
        return not value
    return value * 2 or type(value)(1) if isinstance(value, int | float) else value


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_does_not_mind_the_harmless_keys(family, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny(family))
    settings = model.config.to_dict()
    changes = {key: other_value(settings[key]) for key in keys.BY_MODEL_TYPE[family].harmless & settings.keys()}
    changes |= {"bos_token_id": 3, "pad_token_id": PROMPT[0], "return_dict": True, "output_attentions": False}
    other = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings | changes)).eval()
    other.load_state_dict(model.state_dict())
    assert torch.allclose(other(torch.tensor([PROMPT])).logits, model(torch.tensor([PROMPT])).logits, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_read_keys_are_read_and_the_refused_ones_refused(family, tiny, tmp_path):
    settings = json.loads((tiny(family) / "config.json").read_text())
    settings.pop("layer_types", None)
    if "use_sliding_window" in settings:
        settings |= {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2, "num_hidden_layers": 4}

    def outcome(changes):
        (tmp_path / "config.json").write_text(json.dumps(settings | changes))
        try:
            return read_config(tmp_path).architecture
        except MegarollError as error:
            return error

    table, usual = keys.BY_MODEL_TYPE[family], outcome({})
    elsewhere = {"eos_token_id", *(["attention_bias"] if family == "gpt_oss" else [])}  # read with the weights
    numbers = [key for key in table.read - elsewhere if isinstance(settings.get(key), int | float)]
    assert len(numbers) > 5 and not [key for key in numbers if outcome({key: other_value(settings[key])}) == usual]
    for key in table.refused:
        error = outcome({key: REFUSED_VALUES.get(key, True)})
        assert isinstance(error, UnsupportedError) and key in str(error)
    assert "is_causal=False" in str(outcome({"is_causal": False}))


def test_the_keys_that_minimax_m2_was_released_with(tmp_path):
    settings = {"model_type": "minimax_m2", "head_dim": 128, "rotary_dim": 64, "rope_theta": 5000000}
    settings |= {"mlp_intermediate_size": 8192, "shared_intermediate_size": 0, "shared_moe_mode": "sigmoid"}
    settings |= {f"layernorm_{part}_beta": 1.0 for part in ("full_attention", "linear_attention", "mlp")}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config, architecture, unknown = read_config(tmp_path)
    assert unknown == {} and architecture.rope.percent == 0.5
    config.rope_parameters.pop("partial_rotary_factor", None)  # transformers 5.15 does not derive it
    assert FAMILIES["minimax_m2"].architecture(config) == architecture
    with pytest.raises(UnsupportedError, match="layernorm_mlp_beta"):
        read_config(tmp_path, {"layernorm_mlp_beta": 0.5})


@pytest.mark.parametrize("family", ["minimax_m2", "glm4"])
def test_a_partial_rope_changes_only_by_its_own_override(family, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "rope_parameters": rope}))
    scaled = read_config(tmp_path, {"rope_scaling": YARN}).architecture.rope
    assert (scaled.percent, scaled.scaling.factor) == (0.25, 4)
    both = {"model_type": family, "rope_parameters": rope, "partial_rotary_factor": 0.25}  # as transformers saves it
    (tmp_path / "config.json").write_text(json.dumps(both))
    assert read_config(tmp_path, {"partial_rotary_factor": 0.75}).architecture.rope.percent == 0.75


def test_an_unknown_key_is_named_once_and_can_be_silenced(tiny, tmp_path, caplog):
    rope = {"rope_type": "default", "rope_theta": 1e4, "alpha": 2}
    folder = edited(tiny(), tmp_path, logit_scale=0.5, use_parallel_block=False, rope_parameters=rope)
    assert describe(folder)["unknown_settings"] == {"logit_scale": "0.5", "rope_parameters.alpha": "2"}
    assert greedy(folder) == greedy(tiny())
    assert caplog.text.count("logit_scale=0.5") == 1
    silenced = {"logit_scale": None, "rope_parameters.alpha": None}
    assert describe(folder, config_overrides=silenced)["unknown_settings"] == {}
    with pytest.raises(UnsupportedError, match=r"full_attention=.* in rope_parameters"):
        open_checkpoint(edited(tiny(), tmp_path, rope_parameters={"full_attention": rope}))


def test_unknown_keys_in_each_section_of_a_vision_language_model(tmp_path):
    source = tiny_vlm.save_tiny_vlm("clip", tmp_path / "llava")
    assert describe(source)["unknown_settings"] == {}
    settings = json.loads((source / "config.json").read_text())
    sections = {name: settings[name] | {"gain": 2} for name in ("text_config", "vision_config")}
    folder = edited(source, tmp_path / "edited", gain=2, **sections)
    unknown = describe(folder)["unknown_settings"]
    assert list(unknown) == ["gain", "vision_config.gain", "text_config.gain"]
    assert describe(folder, config_overrides=dict.fromkeys(unknown))["unknown_settings"] == {}

    text = settings["text_config"] | {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}
    rope = open_checkpoint(edited(source, folder, text_config=text)).architecture.rope
    assert (rope.base, rope.scaling.factor) == (1e6, 4)


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
    ],
)
@pytest.mark.slow
def test_published_configs_have_no_unknown_keys(name):
    try:
        folder = hub.download(name, hub.CONFIG_FILES)
    except CheckpointError as error:
        pytest.skip(str(error))
    assert read_config(folder).unknown_settings == {}


@pytest.mark.skipif(not SPEECH.is_dir(), reason="the speech fixture in ../shared is absent")
def test_the_keys_of_a_speech_model(tmp_path):
    assert read_config(SPEECH).unknown_settings == {}
    settings = json.loads((SPEECH / "config.json").read_text())
    settings["audio_decoder_config"]["gain"] = 2
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert read_config(tmp_path).unknown_settings == {"audio_decoder_config.gain": "2"}


def test_rope_scaling_added_by_hand_keeps_the_base(tiny, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    meant = edited(tiny(), tmp_path / "meant", rope_parameters=rope | YARN)
    by_hand = edited(tiny(), tmp_path / "by hand", rope_parameters=rope, rope_scaling=YARN)
    assert open_checkpoint(by_hand).architecture.rope.base == 1e6
    assert_matches(greedy(by_hand), transformers_log_probs(meant), 5e-4)


def test_keys_that_stand_both_in_and_outside_the_rope_parameters(tiny, tmp_path, caplog):
    rope = YARN | {"rope_theta": 1e6}
    folder = edited(tiny(), tmp_path, rope_parameters=rope, rope_theta=500.0, original_max_position_embeddings=16)
    assert_matches(greedy(folder), transformers_log_probs(folder), 5e-4)
    assert "rope_theta of 500.0" in caplog.text


@pytest.mark.parametrize("kind", ["hf", "megatron"])
def test_the_generation_config_survives_training(kind, tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    GenerationConfig(do_sample=True, top_k=20, eos_token_id=[tiny_hf.END_TOKEN, 1]).save_pretrained(source)
    model = rl.training_model(source if kind == "hf" else convert(source, tmp_path / "start", to="megatron"))
    try:
        rl.save_checkpoint(model, tmp_path / "run", 1)
    finally:
        model.ranks.close()
    back = convert(tmp_path / "run", tmp_path / "back", to="hf")
    assert GenerationConfig.from_pretrained(back).to_diff_dict().items() >= {"do_sample": True, "top_k": 20}.items()
    assert GenerationConfig.from_pretrained(back).eos_token_id == [tiny_hf.END_TOKEN, 1]


def test_the_generation_config_survives_a_round_trip(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    defaults = {"do_sample": True, "temperature": 0.6, "top_k": 20, "pad_token_id": 1, "bos_token_id": 1}
    GenerationConfig(**defaults, eos_token_id=[tiny_hf.END_TOKEN, 1]).save_pretrained(source)
    back = convert(convert(source, tmp_path / "run", to="megatron"), tmp_path / "back", to="hf")
    assert GenerationConfig.from_pretrained(back).to_dict() == GenerationConfig.from_pretrained(source).to_dict()

    run = convert(source, tmp_path / "other run", to="megatron", config_overrides={"eos_token_id": 7})
    changed = GenerationConfig.from_pretrained(convert(run, tmp_path / "changed", to="hf"))
    assert (changed.eos_token_id, changed.temperature) == (7, 0.6)
