"""A live model's settings that change after it was built either reach the rollout, or are refused by name."""

import operator

import pytest
import torch
import torch.nn.functional as F
from support import stock_llava, stock_megatron

import megaroll
from megaroll import rl
from megaroll.base.errors import UnsupportedError

PAIR = [[1, 2, 3]], [[4, 5]]


@pytest.fixture(scope="module", autouse=True)
def megatron_on_a_cpu():
    with stock_megatron.on_cpu():
        yield


def attach(model):
    return megaroll.attach(model, vocab_size=128, kv_cache_tokens=64)


def change(model, path, value):
    owner, _, name = path.rpartition(".")
    setattr(operator.attrgetter(owner)(model) if owner else model, name, value)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("config.moe_router_topk_scaling_factor", 2.5, "experts"),
        ("rotary_pos_emb.seq_len_interpolation_factor", 2, "rope"),
    ],
)
def test_an_engine_refuses_a_new_setting_and_the_training_pass_follows_it(path, value, named):
    model = stock_megatron.build(stock_megatron.MOE_ARGS)
    with attach(model) as engine:
        before = rl.log_probs(model, *PAIR)[0]
        change(model, path, value)
        with pytest.raises(UnsupportedError, match=rf"changed \({named}\)"):
            engine.score(*PAIR)
    after = rl.log_probs(model, *PAIR)[0]
    assert (after - before).abs().max() > 1e-3
    torch.testing.assert_close(after, stock_megatron.log_probs(model, [1, 2, 3, 4])[[2, 3], [4, 5]], atol=1e-4, rtol=0)
    with attach(model) as engine:
        assert engine.score(*PAIR)[0].generated_log_probs == after.tolist()


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("decoder.layers.1.input_layernorm.eps", 0.5, None),
        ("decoder.final_layernorm.eps", 0.5, None),
        ("decoder.layers.0.self_attention.core_attention.softmax_scale", 1.0, None),
        ("decoder.layers.0.mlp.router.topk", 4, None),
        ("config.activation_func", F.gelu, "activation"),
        ("decoder.layers.0.mlp.experts.local_experts.3.activation_func", F.gelu, None),
        ("rotary_pos_emb.inv_freq", torch.ones(8), "RoPE frequencies"),
        ("share_embeddings_and_output_weights", True, "tied_embeddings|output_layer"),
    ],
)
def test_a_module_that_departs_from_its_config_is_refused(path, value, named):
    model = stock_megatron.build(stock_megatron.MOE_ARGS)
    with attach(model) as engine:
        rl.log_probs(model, *PAIR)
        change(model, path, value)
        for call in (lambda: engine.score(*PAIR), lambda: rl.log_probs(model, *PAIR), lambda: attach(model)):
            with pytest.raises(UnsupportedError, match=named or path):
                call()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("config.moe_router_topk", 1),
        ("decoder.layers.1.input_layernorm.eps", 0.5),
        ("decoder.layers.0.self_attention.core_attention.scale", 1.0),
    ],
)
def test_so_is_a_setting_of_a_training_model(tiny, path, value):
    model = rl.training_model(tiny("mixtral"))
    with attach(model) as engine, megaroll.load(tiny("mixtral"), kv_cache_tokens=64) as loaded:
        change(model, path, value)
        for call in (lambda: engine.score(*PAIR), lambda: loaded.update_weights(model)):
            with pytest.raises(UnsupportedError, match=path.removeprefix("config.")):
                call()


def test_settings_without_a_bearing_on_the_outputs_may_change():
    model = stock_megatron.build(stock_megatron.MOE_ARGS | {"apply_query_key_layer_scaling": True})
    with attach(model) as engine:
        expected = engine.score(*PAIR)[0].generated_log_probs
        model.max_sequence_length *= 2
        vars(model.config).update(hidden_dropout=0.0, moe_aux_loss_coeff=0.1, no_sync_func=print)
        assert engine.score(*PAIR)[0].generated_log_probs == expected


def test_a_towers_new_setting_is_refused():
    model = stock_llava.build("clip")
    with attach(model) as engine:
        model.vision_model.config.activation_func = F.relu
        with pytest.raises(UnsupportedError, match="vision settings"):
            engine.score(*PAIR)
