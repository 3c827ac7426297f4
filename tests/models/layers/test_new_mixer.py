"""A mixer that a test defines is read from Megatron's arguments, converted and attached, with no edit to the source."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from megatron.core.models.gpt import GPTModel
from support import stock_megatron as stock
from support.checkpoint_runs import COUNT, PROMPT, assert_matches, greedy
from support.new_mixer import Bottleneck, BottleneckAttention

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.layers.registry import BLOCKS

OWN = {"bottleneck": True, "bottleneck_rank": 8, "bottleneck_gain": 0.5, "bottleneck_fusion": True}
ARGS = stock.LLAMA_ARGS | OWN


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch, stock.on_cpu():
        patch.setitem(BLOCKS, "bottleneck", BottleneckAttention)
        yield


def trainer(own=OWN, seed=0):
    config = stock.build(stock.LLAMA_ARGS, seed=None).config
    vars(config).update(own, attention_dropout=0.0)
    model = GPTModel(config, rl.layer_spec(config), stock.VOCAB_SIZE, 64, position_embedding_type="rope")
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.parameters():
        tensor.normal_(float(tensor.ndim == 1), 0.2, generator=generator)
    return model.eval()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return stock.save_dist(trainer(), ARGS, tmp_path_factory.mktemp("run")).parent


@pytest.fixture(scope="module")
def output(run):
    return greedy(run, kv_cache_tokens=512)


def test_it_runs_from_its_arguments_as_it_was_trained(run, output):
    assert_matches(output, partial(stock.log_probs, trainer()))
    checkpoint = open_checkpoint(run)
    assert checkpoint.architecture.mixer == Bottleneck(bottleneck_rank=8, bottleneck_gain=0.5)
    assert checkpoint.unknown_settings == {}
    assert open_checkpoint(run, config_overrides={"bottleneck_gain": 2.0}).architecture.mixer.bottleneck_gain == 2


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"bottleneck_gain": -1.0}, "bottleneck_gain"),
        ({"add_bias_linear": True}, "add_bias_linear=True is not supported"),
        ({"multi_latent_attention": True}, "multi_latent_attention is not supported with bottleneck"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(run, overrides, cause):
    with pytest.raises(MegarollError, match=cause):
        open_checkpoint(run, config_overrides=overrides)


def test_the_trainer_loads_its_conversion(run, tmp_path):
    copy = convert(run, tmp_path / "copy", to="megatron")
    again = trainer(seed=1)
    common = stock.load_dist(again, copy / "iter_0000001")
    torch.testing.assert_close(stock.weights(again), stock.weights(trainer()), rtol=0, atol=0)
    assert (common["args"].bottleneck, common["args"].bottleneck_rank) == (True, 8)
    assert common["megaroll"]["config"] == {"bottleneck_gain": 0.5}
    with pytest.raises(MegarollError, match="cannot have mixer=Bottleneck"):
        convert(run, tmp_path / "hf", to="hf")


def test_our_notes_keep_a_field_that_megatron_has_no_setting_for(run, tmp_path):
    checkpoint = open_checkpoint(run)
    model = replace(checkpoint.architecture, mixer=replace(checkpoint.architecture.mixer, bottleneck_epsilon=0.1))
    saved = save_iteration(model, checkpoint.read, tmp_path, 1)
    assert open_checkpoint(saved).architecture == model
    overridden = open_checkpoint(saved, config_overrides={"bottleneck_gain": 2.0}).architecture
    assert overridden.mixer == replace(model.mixer, bottleneck_gain=2.0)


def test_attach_has_the_checkpoints_bits_and_watches_its_settings(output):
    model, params = trainer(), SamplingParams.greedy(max_tokens=COUNT, ignore_eos=True)
    with megaroll.attach(model, vocab_size=stock.VOCAB_SIZE, kv_cache_tokens=512) as engine:
        (result,) = engine.generate([PROMPT], sampling_params=params)
        assert [result.generated_tokens, result.generated_log_probs] == output
        model.config.bottleneck_gain = 2.0
        with pytest.raises(MegarollError, match=r"layers\.0\.self_attention\.gain is 0\.5"):
            engine.generate([PROMPT], sampling_params=params)


def test_weights_with_other_settings_are_refused_by_the_field(run):
    engine = megaroll.load(run, device="cpu", kv_cache_tokens=512)
    with engine, pytest.raises(MegarollError, match=r"its bottleneck_gain is 2\.0"):
        engine.update_weights(trainer(OWN | {"bottleneck_gain": 2.0}))
