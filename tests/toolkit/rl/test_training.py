"""The trainer's side, in one process."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import layers
from megatron.core.transformer import TransformerConfig
from support import stock_megatron, training
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE

import megaroll
from megaroll import MegarollError, rl


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_rollouts_and_trainer_never_differ(runs, name):
    model = rl.training_model(runs / name)
    with megaroll.attach(model) as engine:
        training.assert_trained_exactly(training.train(model, engine))


@pytest.mark.parametrize("name", MODELS)
def test_values_are_the_engines_and_gradients_the_stock_models(runs, name):
    model, expected = rl.training_model(runs / name), torch.load(runs / f"{name}.pt")
    prompts, continuations, weights = training.batch()
    values = rl.log_probs(model, prompts, continuations, temperature=TEMPERATURE)
    with megaroll.load(runs / name) as engine:
        scored = engine.score(prompts, continuations, temperature=TEMPERATURE)
    assert [each.tolist() for each in values] == [result.generated_log_probs for result in scored]
    torch.testing.assert_close(values, expected["values"], atol=1e-4, rtol=0)
    training.weighted(values, weights).backward()
    assert dict(model.named_parameters()).keys() == expected["grads"].keys()
    for path, parameter in model.named_parameters():
        assert training.relative_error(parameter.grad, expected["grads"][path]) < 1e-4, path


@pytest.mark.parametrize("name", ["llama", "gpt", "moe"])
@pytest.mark.parametrize("order", ["stock first", "ours first", "one loss"])
def test_gradients_add_to_those_of_a_fused_stock_backward(runs, name, order, monkeypatch):
    """Apex's kernel needs a GPU, so torch stands in for it. The rest is Megatron's."""
    kernel = SimpleNamespace(wgrad_gemm_accum_fp32=lambda x, grad, total: total.addmm_(grad.T, x))
    monkeypatch.setattr(layers, "fused_weight_gradient_mlp_cuda", kernel, raising=False)
    monkeypatch.setattr(layers, "_grad_accum_fusion_available", True)
    prompts, continuations, weights = training.batch()
    with stock_megatron.on_cpu(), mock.patch("torch.cuda.current_stream"):
        chunk = stock_megatron.build(MODELS[name] | {"gradient_accumulation_fusion": True})
        with torch.enable_grad():
            model = DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), chunk)
            theirs = training.weighted(training.stock_log_probs(model, prompts[:2], continuations[:2]), weights[:2])
            values = rl.log_probs(model, prompts[2:], continuations[2:], temperature=TEMPERATURE, vocab_size=VOCAB_SIZE)
            ours = training.weighted(values, weights[2:])
            for loss in {"stock first": [theirs, ours], "ours first": [ours, theirs]}.get(order) or [ours + theirs]:
                loss.backward()
    assert chunk.decoder.layers[0].self_attention.linear_qkv.weight.grad_added_to_main_grad
    expected = torch.load(runs / f"{name}.pt")["grads"]
    for path, parameter in chunk.named_parameters():
        assert training.relative_error(parameter.main_grad, expected[path]) < 1e-4, path


def test_bfloat16_parameters_are_exact_too(runs):
    model = rl.training_model(runs / "gpt", dtype="bfloat16")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    with megaroll.attach(model) as engine, torch.autocast("cpu"):
        training.assert_trained_exactly(training.train(model, engine, 3), 3)


def test_megatrons_own_forward_takes_padded_and_packed_batches(runs):
    model, tokens = rl.training_model(runs / "windowed"), torch.arange(24).view(2, 12)
    logits = model(tokens, torch.arange(12).expand(2, -1), torch.ones(1, 1, 12, 12).triu(1).bool())
    with stock_megatron.on_cpu():
        expected = training.stock_logits(stock_megatron.build(MODELS["windowed"]), tokens[1].tolist())
    torch.testing.assert_close(logits[1], expected, atol=1e-4, rtol=0)
    ends = torch.tensor([0, 12, 24], dtype=torch.int32)
    packing = PackedSeqParams(qkv_format="thd", cu_seqlens_q=ends, cu_seqlens_kv=ends)
    assert torch.equal(model(tokens.view(1, -1), None, None, packed_seq_params=packing).view_as(logits), logits)
    with pytest.raises(MegarollError, match="attend causally"):
        model(tokens, None, torch.zeros(1, 1, 12, 12).bool())


def test_a_model_in_training_needs_attach(runs):
    with pytest.raises(MegarollError, match="attach"):
        megaroll.TextEngine(megaroll.TextGenerationController(rl.training_model(runs / "llama"), None))


def test_empty_continuations_and_frozen_parameters(runs):
    model = rl.training_model(runs / "llama")
    model.embedding.requires_grad_(False)
    values = rl.log_probs(model, [[1], [], [2]], [[], [], [3, 4]])
    assert [len(each) for each in values] == [0, 0, 2] and rl.log_probs(model, [], []) == []
    torch.cat(values).sum().backward()
    rl.finalize_grads(model)
    assert model.embedding.word_embeddings.weight.grad is None and model.output_layer.weight.grad.any()


@pytest.mark.parametrize(
    ("prompts", "continuations", "settings", "cause"),
    [
        (["text"], [[1]], {}, "token ids"),
        ([[1]], [[VOCAB_SIZE]], {}, "outside the vocabulary"),
        ([[1], []], [[1], [1]], {}, "empty"),
        ([[1], [2]], [[1]], {}, "one for each"),
        ([[1] * 60], [[1] * 6], {}, "64"),
        ([[1]], [[1]], {"temperature": 0}, "above 0"),
        ([[1]], [[1]], {"vocab_size": 129}, "at most 128"),
    ],
)
def test_bad_arguments(runs, prompts, continuations, settings, cause):
    with pytest.raises(MegarollError, match=cause):
        rl.log_probs(rl.training_model(runs / "gpt"), prompts, continuations, **settings)


@pytest.mark.parametrize("setting", ["attention_dropout", "moe_aux_loss_coeff"])
def test_the_spec_refuses_what_its_layers_would_ignore(setting):
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, attention_dropout=0.0)
    setattr(config, setting, 0.1)
    with pytest.raises(MegarollError, match=setting):
        rl.layer_spec(config)


def test_a_saved_checkpoint_has_the_trained_weights_and_the_tokenizer(tiny, tmp_path):
    model = rl.training_model(tiny("qwen3"))
    with megaroll.attach(model) as engine:
        training.train(model, engine, 1)
        rl.save_checkpoint(model, tmp_path, 1)
        params = megaroll.SamplingParams(seed=0)
        (live,) = engine.generate("Once upon", sampling_params=params)
    with megaroll.load(tmp_path) as engine:
        (loaded,) = engine.generate("Once upon", sampling_params=params)
    assert (loaded.generated_text, loaded.generated_log_probs) == (live.generated_text, live.generated_log_probs)
