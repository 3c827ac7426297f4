"""No setting is ignored by default: each is read, refused, harmless or reported."""

import dataclasses
import json

import pytest
import torch
from megatron.core.transformer import MLATransformerConfig
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, greedy, our_warnings
from support.command import run_here
from support.stock_megatron import LLAMA_ARGS, MOE_ARGS

import megaroll
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.megatron.known_settings import kind_of
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.architecture import Llama3Scaling, Rope, YarnScaling
from megaroll.models.shapes import tensor_shapes


def test_every_field_of_the_installed_megatron_is_classed():
    """When this fails on a new release, read what the field does, and add it to the table that fits."""
    with stock.on_cpu():
        attributes = vars(stock.build(MOE_ARGS).config)
    names = {*attributes, *(field.name for field in dataclasses.fields(MLATransformerConfig))}
    assert len(names) > 170 and sorted(name for name in names if kind_of(name) is None) == []


def test_harmless_fields_leave_stocks_outputs_alone():
    """Each switch and number is changed after the model is built. Megatron's CUDA-only paths cannot run here."""
    changed, ran = [], 0
    with stock.on_cpu():
        model = stock.build(MOE_ARGS | {"moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 24})
        expected = stock.log_probs(model, PROMPT)
        for name, value in dict(vars(model.config)).items():
            if kind_of(name) != "harmless" or type(value) not in (bool, int, float):
                continue
            setattr(model.config, name, not value if isinstance(value, bool) else value + 1)
            try:
                distance = (stock.log_probs(model, PROMPT) - expected).abs().max()
            except Exception:
                continue
            finally:
                setattr(model.config, name, value)
            ran += 1
            if distance > 2e-5:
                changed.append(name)
    assert changed == [] and ran > 80


def test_an_unknown_setting_gets_one_warning_and_shows_in_inspect(legacy, trained, caplog, capfd):
    run = legacy(logit_scale=0.5, router_temperature=2, unset=None, off=False, zero=0, empty=[], lr=0.1)
    assert greedy(run) == trained().output
    (warning,) = our_warnings(caplog)
    assert "logit_scale=0.5, router_temperature=2." in warning
    shown = json.loads(run_here(capfd, "inspect", run, "--json").stdout)
    assert shown["unknown_settings"] == {"logit_scale": "0.5", "router_temperature": "2"}
    assert ["logit_scale", "0.5"] in [line.split() for line in run_here(capfd, "inspect", run).stdout.splitlines()]
    assert run_here(capfd, "generate", run, "--prompt", "1 2", "--max-tokens", 1).stderr.count("logit_scale") == 1
    assert describe(run, config_overrides={"logit_scale": None})["unknown_settings"] == {"router_temperature": "2"}


def test_update_weights_reports_each_unknown_setting_once(legacy, caplog):
    with megaroll.load(legacy(logit_scale=0.5), device="cpu") as engine:
        for iteration in (2, 3):
            engine.update_weights(legacy(iteration=iteration, logit_scale=0.5, router_temperature=2))
    loaded, updated = our_warnings(caplog)
    assert ": logit_scale=0.5." in loaded and ": router_temperature=2." in updated


def test_a_frameworks_own_arguments_are_known_only_in_its_checkpoints(legacy):
    own = {"router_policy": "cache_aware", "gamma": 1.0}
    assert describe(legacy(**own))["unknown_settings"].keys() == own.keys()
    assert describe(legacy(**own, hf_checkpoint="/models/qwen", rollout_batch_size=8))["unknown_settings"] == {}


def test_our_conversions_hold_only_known_settings(trained, tiny, tmp_path):
    for index, source in enumerate((trained(MOE_ARGS).run, tiny("llama"), tiny("gpt2"))):
        facts = describe(convert(source, tmp_path / str(index), to="megatron"))
        assert (facts["unknown_settings"], facts["warnings"]) == ({}, [])


def test_what_we_save_reads_back_as_the_same_model(trained, tmp_path):
    """`rl.save_checkpoint` has no check of its own, and no trainer's habits may apply to its arguments."""
    base = open_checkpoint(trained().run).architecture

    def read_back(architecture, iteration):
        shapes = tensor_shapes(architecture)
        folder = save_iteration(architecture, lambda name, rows: torch.zeros(shapes[name])[rows], tmp_path, iteration)
        checkpoint = open_checkpoint(folder)
        assert (checkpoint.warnings, checkpoint.length_warning) == ((), None)
        return checkpoint.architecture

    yarn = YarnScaling(factor=4.0, original_max_positions=16, attention_factor=1.3, round_range=False)
    ropes = [Rope(base=5e5, scaling=yarn)]
    for scaling in (None, Llama3Scaling(factor=32.0), Llama3Scaling(factor=32.0, low_freq_factor=2.0)):
        ropes += [Rope(base=5e5, scaling=scaling), Rope(base=5e5, scaling=scaling, interpolation_factor=4, percent=0.5)]
    models = [dataclasses.replace(base, rope=rope, max_positions=4096) for rope in ropes]
    for activation in ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"):
        models += [dataclasses.replace(base, activation=activation, gated_linear_unit=gated) for gated in (False, True)]
    assert [read_back(model, iteration) for iteration, model in enumerate(models)] == models
    with pytest.raises(UnsupportedError, match="attention_factor"):
        read_back(dataclasses.replace(base, rope=Rope(base=5e5, scaling=dataclasses.replace(yarn, factor=1.0))), 99)


@pytest.mark.parametrize(
    "name", ["moe_expert_capacity_factor", "moe_expert_rank_capacity_factor", "moe_input_jitter_eps"]
)
def test_dropped_tokens_and_noise_are_left_out_with_a_warning(name, legacy, trained, caplog):
    source = trained(MOE_ARGS)
    assert greedy(legacy(source.state, **MOE_ARGS, **{name: 0.5})) == source.output
    assert name in caplog.text


def test_a_live_model_goes_through_the_same_tables(caplog):
    with stock.on_cpu():
        model = stock.build(LLAMA_ARGS)
        model.config.logit_scale = 0.5
        model.config.mtp_num_layers = 1
        megaroll.attach(model, vocab_size=128).close()
        assert [warning.count(": logit_scale=0.5.") for warning in our_warnings(caplog)] == [1]
        with pytest.raises(UnsupportedError, match="mtp_num_layers"):
            model.config.attention_dropout = 0
            megaroll.rl.layer_spec(model.config)
        for name, value in (("rotary_base_per_layer", [100, 200]), ("yarn_rotary_scaling_factor", 4.0)):
            setattr(model.config, name, value)
            with pytest.raises(UnsupportedError, match=name):
                megaroll.attach(model, vocab_size=128)
            delattr(model.config, name)
