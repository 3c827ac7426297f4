"""Qwen-VL in Megatron-Bridge's names and settings. frameworks/test_bridge_vision.py runs Bridge's own code."""

import pytest
from support import bridge_files, stock_megatron
from support.bridge_checks import PARAMS, QUESTION, as_bridge_runs, assert_opens, results_and_tensors
from support.results import bits
from support.tiny_qwen_vl import MODELS, PIXELS

from megaroll.checkpoints.convert import convert

heavy = pytest.mark.heavy


@pytest.mark.parametrize("kind", [kind if kind == "qwen2_5_vl" else pytest.param(kind, marks=heavy) for kind in MODELS])
def test_an_update_in_bridges_names(qwen, kind):
    expected, tensors = results_and_tensors(qwen(kind), kind)
    with as_bridge_runs(qwen(kind, 1), kind) as engine:
        engine.update_weights(tensors)
        assert bits(engine.generate(QUESTION, None, PARAMS)) == expected


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_a_checkpoint_in_bridges_names(qwen, tmp_path, kind):
    expected, tensors = results_and_tensors(qwen(kind), kind)
    fields = bridge_files.provider_fields(kind)
    with stock_megatron.on_cpu():
        iteration = bridge_files.save(bridge_files.as_sharded(tensors), fields, tmp_path)
    assert_opens(iteration, fields, qwen(kind), expected)
    with as_bridge_runs(convert(iteration, tmp_path / "hf", to="hf", tokenizer=qwen(kind)), kind, PIXELS) as engine:
        assert bits(engine.generate(QUESTION, None, PARAMS)) == expected
