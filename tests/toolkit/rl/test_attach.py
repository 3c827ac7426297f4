"""`megaroll.attach` on stock models, in one process."""

import gc
import weakref

import pytest
import torch
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.module import Float16Module
from support import stock_megatron, training
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE
from torch.distributed.fsdp import fully_shard

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.ops.checksums import checksums

PROMPT = list(range(40))  # long enough for the prefix cache


@pytest.fixture(scope="module", autouse=True)
def megatron_on_cpu(runs):
    with stock_megatron.on_cpu():
        yield


def attach(model, **options):
    return megaroll.attach(model, vocab_size=VOCAB_SIZE, kv_cache_tokens=512, **options)


def scores(engine):
    return engine.score([PROMPT], [[1, 2, 3]], temperature=TEMPERATURE)[0].generated_log_probs


def assert_follows(engine, model):
    (expected,) = training.stock_log_probs(model, [PROMPT], [[1, 2, 3]])
    assert scores(engine) == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_it_shares_the_parameters_and_touches_nothing(name):
    model = stock_megatron.build(MODELS[name]).train()
    state, settings = torch.get_rng_state(), dict(vars(model.config))
    with attach(model) as engine:
        engine.generate([PROMPT])
        assert torch.equal(torch.get_rng_state(), state) and vars(model.config) == settings
        assert all(module.training for module in model.modules())
        assert {*map(id, engine.model.parameters())} == {*map(id, model.parameters())}
        assert_follows(engine, model.eval())
        (values,) = rl.log_probs(model, [PROMPT], [[1, 2, 3]], temperature=TEMPERATURE)  # with attach's vocab_size
        assert values.tolist() == scores(engine)


def test_a_stock_model_over_our_layers(runs, monkeypatch):
    monkeypatch.setattr(stock_megatron, "get_gpt_decoder_block_spec", lambda config, **_: rl.layer_spec(config))
    model = stock_megatron.build(MODELS["sigmoid-moe"]).train()
    with attach(model) as engine, torch.enable_grad():
        training.assert_trained_exactly(training.train(model, engine, 2), 2)
        assert_follows(engine, model)  # Megatron's own forward, which also counts tokens for the expert bias
    assert model.decoder.layers[0].mlp.router.local_tokens_per_expert.sum() == 42 * 3


def swap_rows(model):
    rows = model.decoder.layers[0].self_attention.linear_proj.weight.data
    rows[[0, 1]] = rows[[1, 0]]


def rebind(model):
    weight = model.decoder.layers[0].input_layernorm.weight
    weight.data = weight.data * 2


def replace(model):
    model.output_layer.weight = torch.nn.Parameter(-model.output_layer.weight)


def write_through_numpy(model):
    model.embedding.word_embeddings.weight.detach().numpy()[3] *= -1


def move_the_expert_bias(model):
    model.decoder.layers[0].mlp.router.expert_bias.data[0] += 5


@pytest.mark.parametrize("write", [swap_rows, rebind, replace, write_through_numpy, move_the_expert_bias])
def test_any_write_is_noticed_by_the_next_call(write):
    model = stock_megatron.build(MODELS["sigmoid-moe"])
    with attach(model) as engine:
        before = scores(engine)
        assert engine.generate([PROMPT])[0].num_cached_tokens == 32 and engine.weight_version == 0
        write(model)
        (result,) = engine.generate([PROMPT])
        assert result.num_cached_tokens == 0 and set(result.weight_versions) == {1} == {engine.weight_version}
        assert scores(engine) != before
        assert_follows(engine, model)


def test_weights_that_are_swapped_out_and_back_leave_no_trace():
    model = stock_megatron.build(MODELS["llama"])
    with attach(model) as engine:
        before = scores(engine)
        swap_rows(model)  # as for a reference policy
        assert rl.log_probs(model, [PROMPT], [[1, 2, 3]], temperature=TEMPERATURE)[0].tolist() != before
        swap_rows(model)
        engine.reset_prefix_cache()
        assert scores(engine) == before and engine.weight_version == 0


def test_a_stream_and_single_steps_follow_a_write():
    model, params = stock_megatron.build(MODELS["llama"]), SamplingParams(max_tokens=3)
    with attach(model, speculation=False) as engine:
        for chunk in engine.stream([PROMPT], sampling_params=params):
            rebind(model)
            result = chunk.result
        assert result.weight_versions == [0, 1, 2]
        request_id = engine.scheduler.add_request(prompt_tokens=PROMPT, sampling_params=params)
        for _ in range(3):
            engine.step()
            swap_rows(model)
        assert engine.scheduler.completed_request_pool[request_id].weight_versions == [3, 4, 5]


def test_sleep_lets_the_trainer_offload_its_weights():
    model = stock_megatron.build(MODELS["llama"])
    with attach(model) as engine:
        before, weight = scores(engine), model.output_layer.weight
        engine.sleep(2)
        kept = weight.data.clone()
        weight.untyped_storage().resize_(0)
        engine.wake()
        with pytest.raises(MegarollError, match="offloaded"):
            scores(engine)
        weight.data = kept
        assert scores(engine) == before and engine.weight_version == 0


def test_a_first_call_in_inference_mode_does_not_spoil_later_ones():
    model = stock_megatron.build(MODELS["llama"])
    with torch.inference_mode():
        engine = attach(model)
        before = scores(engine)
        assert rl.log_probs(model, [PROMPT], [[1, 2, 3]], temperature=TEMPERATURE)[0].tolist() == before
    with engine, torch.enable_grad():
        training.assert_trained_exactly(training.train(model, engine, 2), 2)


def test_a_model_in_a_float16_module(runs):
    model = stock_megatron.build(MODELS["llama"])
    model.config.bf16 = True
    with (
        attach([Float16Module(model.config, model)]) as engine,
        megaroll.load(runs / "llama", dtype="bfloat16") as loaded,
    ):
        assert scores(engine) == scores(loaded)


def test_transformer_engines_names():
    """Its layers need a GPU, so this moves a local model's Parameters to where they would be."""
    model = stock_megatron.build(MODELS["moe"] | {"moe_layer_freq": [0, 1]})
    with attach(model) as engine:
        expected = scores(engine)
    dense, sparse = model.decoder.layers
    for layer in (dense, sparse):
        layer.self_attention.linear_qkv.layer_norm_weight = layer.input_layernorm.weight
        layer.input_layernorm = IdentityOp()
    dense.mlp.linear_fc1.layer_norm_weight, dense.pre_mlp_layernorm = dense.pre_mlp_layernorm.weight, IdentityOp()
    grouped = torch.nn.ModuleDict({"linear_fc1": torch.nn.Module(), "linear_fc2": torch.nn.Module()})
    for number, expert in enumerate(sparse.mlp.experts.local_experts):
        for name, linear in grouped.items():
            linear.register_parameter(f"weight{number}", getattr(expert, name).weight)
    sparse.mlp.experts = grouped
    with attach(model) as engine:
        assert scores(engine) == expected


def to_fp8(model):
    model.output_layer.weight = torch.nn.Parameter(model.output_layer.weight.to(torch.float8_e4m3fn))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (fully_shard, "FSDP"),
        (lambda model: fully_shard(model.decoder.layers[0]), "FSDP"),
        (to_fp8, "FP8"),
        (lambda model: setattr(model.config, "context_parallel_size", 2), "Context parallelism"),
        (lambda model: setattr(model.config, "use_mup", True), "use_mup"),
        (lambda model: setattr(model.decoder, "adapter", torch.nn.Linear(2, 2)), "adapter.bias is unknown"),
        (lambda model: model.rotary_pos_emb.inv_freq.mul_(0.5), "RoPE"),
    ],
)
def test_what_it_cannot_follow_is_refused_by_name(change, cause):
    model = stock_megatron.build(MODELS["llama"])
    change(model)
    with pytest.raises(MegarollError, match=cause):
        attach(model)


def test_other_mistakes(caplog):
    model = stock_megatron.build(MODELS["llama"])
    with pytest.raises(MegarollError, match="Linear is no Megatron GPTModel"):
        attach(torch.nn.Linear(2, 2))
    with pytest.raises(MegarollError, match="share_prompts"):
        attach(model, share_prompts=True)
    with megaroll.attach(model) as engine, pytest.raises(MegarollError, match="attached"):
        assert "All 128 rows" in caplog.text
        engine.update_weights(model)


def test_nothing_keeps_a_trainer_alive():
    model = stock_megatron.build(MODELS["llama"])
    with attach(model) as engine:
        scores(engine)
        rl.log_probs(model, [[1]], [[2]])
    weight = weakref.ref(model.output_layer.weight)
    del model
    gc.collect()
    gc.collect()  # the first frees the model, and so our twin of it
    assert weight() is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksums_tell_apart_what_a_plain_sum_would_not(dtype):
    x = torch.randn(3, 4099, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = x.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(nudged.new_tensor(9))
    variants = [x, -x, x.flip(0), x.flip(1), x.roll(4096), nudged, torch.zeros_like(x)]
    assert len(set(checksums(variants))) == len(variants) and checksums([x.clone()]) == checksums([x])
