"""Checkpoints that the trainers' own code wrote, and the arguments of public launch scripts."""

import json
import re
from collections import Counter

import pytest
from support.paths import SHARED

import megaroll
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.architectures import differences
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.huggingface import config as hf_config
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import custom_layers, known_settings, reader, slime_qwen, trainer_args
from megaroll.checkpoints.source import open_checkpoint

UPSTREAM = SHARED / "upstream"
CHECKPOINTS = UPSTREAM / "checkpoints"
NEEDED_OVERRIDES = {"bridgemain-llama-gptmodelconfig": {"activation_func": "silu"}}

pytestmark = [
    pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the trainers' own files in ../shared are absent"),
    pytest.mark.usefixtures("hub_names"),
]


def launch_args():
    common = json.loads((UPSTREAM / "launch-args" / "common.json").read_text())
    rows = map(json.loads, (UPSTREAM / "launch-args" / "models.jsonl").read_text().splitlines())
    return {row["name"]: common | row["args"] for row in rows}


def architecture_of(args):
    customized = custom_layers.read(args)
    config, _ = trainer_args.corrected_config(customized.settings, (), is_fork=False)
    return customized.apply(megatron_config.to_architecture(config, 128, 128))


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.glob("*/")), ids=lambda folder: folder.name)
def test_log_probs_are_the_writers(folder):
    expected, overrides = json.loads((folder / "expected.json").read_text()), NEEDED_OVERRIDES.get(folder.name, {})
    for name, value in overrides.items():
        with pytest.raises(CheckpointError, match=f"--config-override {name}={value}"):
            describe(folder)
    with megaroll.load(folder, device="cpu", config_overrides=overrides) as engine:
        params = megaroll.SamplingParams(max_tokens=1, prompt_logprobs=True)
        (result,) = engine.generate([expected["tokens"]], sampling_params=params)
    assert result.prompt_log_probs == pytest.approx(expected["log_probs"], abs=1e-4)
    saved = reader.read_saved(next(folder.glob("iter_*"), folder))
    assert [name for name in saved.settings if known_settings.kind_of(name) is None] == []


def test_nemo_keeps_a_hub_name_in_an_artifact(hub_names):
    assert open_checkpoint(CHECKPOINTS / "nemo-llama32-hubtok").load_tokenizer() is not None
    assert hub_names == ["HuggingFaceTB/SmolLM2-135M-Instruct"]


def test_every_launch_argument_is_classed():
    names = {name for args in launch_args().values() for name in args}
    assert len(names) > 700 and sorted(name for name in names if known_settings.kind_of(name) is None) == []


def test_launch_scripts_open_or_are_refused_by_name(tmp_path):
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    (tmp_path / "config.json").write_text(json.dumps({f"linear_{name}": 4 for name in sizes}))
    base = {"hf_checkpoint": tmp_path}  # slime's users add it to these scripts
    outcomes = Counter()
    for args in launch_args().values():
        try:
            architecture_of(slime_qwen.as_native_args(args | base))
            outcomes["opens"] += 1
        except UnsupportedError as error:
            outcomes[re.match(r"The checkpoint's (\w+)=", str(error))[1]] += 1
    assert outcomes == {
        "opens": 68,
        "spec": 3,
        "export_moe_apply_probs_on_input": 2,
    }


def test_deepseek_v3s_arguments_are_the_model_of_its_config():
    """transformers' defaults are that model's, apart from YaRN."""
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1, "mscale_all_dim": 1}
    released = hf_config.to_architecture(hf_config.parse_config({"model_type": "deepseek_v3", "rope_scaling": yarn}))
    assert differences(architecture_of(launch_args()["slime-deepseek-v3"]), released) == [
        "vocab_size",
        "padded_vocab_size",
    ]


def test_modelopt_gpt_oss_has_yarn():
    scaling = architecture_of(launch_args()["modelopt-gpt-oss-20b"]).rope.scaling
    assert (scaling.factor, scaling.original_max_positions, scaling.round_range) == (32, 131072, False)


def test_the_arguments_of_megatron_021_show_that_it_applies_both_factors():
    folder = UPSTREAM.parent / "fixtures" / "qwen3_dist_021" / "iter_0000010"
    factors = {"use_rope_scaling": True, "rope_scaling_factor": 32.0, "rotary_seq_len_interpolation_factor": 4}
    args = reader.read_saved(folder).settings | factors
    rope = architecture_of(args).rope
    assert (rope.scaling.factor, rope.interpolation_factor) == (32, 4)
    assert [name for name in args if known_settings.kind_of(name) is None] == []
