"""A live model that others' code built, beside its own forward pass and beside the checkpoint that we save of it."""

import pytest
import torch
from megatron.core import parallel_state
from support import stock_megatron as stock
from support.new_blocks import sample, training_log_probs
from support.training import relative_error

import megaroll
from megaroll import SamplingParams, rl
from megaroll.checkpoints.megatron.live import LiveModel

SMALL = {"kv_cache_tokens": 512}


def shake(model):
    """Random weights. The TP ranks agree on those that each has whole, and on no others."""
    rank, sharded = parallel_state.get_tensor_model_parallel_rank(), LiveModel(model).gathered.values()
    for seed, (name, tensor) in enumerate(stock.weights(model).items()):
        module = model.get_submodule(name.rpartition(".")[0])
        is_shard = module in sharded or (tensor.ndim == 2 and ".router." not in name)
        generator = torch.Generator().manual_seed(10 * seed + rank * is_shard)
        # A small output lets the epsilon of a norm after it show.
        size = 0.002 if hasattr(module, "post_layernorm") else 0.2
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), size, generator=generator)
    return model.eval()


def their_log_probs(model, samples):
    values = []
    for prompt, tokens, _ in samples:
        ids = torch.tensor([prompt + tokens[:-1]])
        length = ids.shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        logits = model(ids, torch.arange(length)[None], mask, runtime_gather_output=True)[0, len(prompt) - 1 :]
        values.append(logits.log_softmax(-1)[range(len(tokens)), tokens])
    return torch.cat(values)


def check(model, folder):
    """On every rank, within `stock.on_cpu`. Returns the paths of the weights that had to be gathered."""
    live = LiveModel(model)
    with megaroll.attach(model, vocab_size=model.vocab_size, **SMALL) as engine:
        samples = sample(engine)
        expected = [value for _, _, values in samples for value in values]
        assert their_log_probs(model, samples).tolist() == pytest.approx(expected, abs=1e-4)
        rl.save_checkpoint(model, folder, 1)
        assert sample(engine) == samples and engine.weight_version == 0

        params = SamplingParams.greedy(max_tokens=3, ignore_eos=True)
        for _ in engine.stream([samples[0][0]], sampling_params=params):
            if not engine.weight_version:  # between two steps, and only weights of which the engine has a copy
                for module in live.gathered.values() or [model.decoder.final_layernorm]:
                    module.weight.mul_(1.5)
        assert engine.weight_version == 1
        changed = sample(engine)
        assert changed != samples and engine.weight_version == 1
        flat = [value for _, _, values in changed for value in values]
        assert their_log_probs(model, changed).tolist() == pytest.approx(flat, abs=1e-4)
        with megaroll.load(folder, device="cpu", **SMALL) as loaded:
            assert sample(loaded) == samples
            loaded.update_weights(model)
            assert sample(loaded) == changed
        rl.load_checkpoint(model, folder)
        assert sample(engine) == samples

    whole = rl.training_model(folder, device="cpu")
    with torch.enable_grad():
        for each in (model, whole):
            values = torch.cat(training_log_probs(each, samples))
            assert values.tolist() == expected
            values.sum().backward()
            rl.finalize_grads(each)
        if parallel_state.get_tensor_model_parallel_world_size() == 1:
            named = dict(model.named_parameters())
            grads = torch.autograd.grad(their_log_probs(model, samples).sum(), named.values(), materialize_grads=True)
            for (name, parameter), grad in zip(named.items(), grads, strict=True):
                assert relative_error(parameter.grad.to_dense(), grad) < 1e-3, name
    for shard in live.shards(live.differentiable()):
        if shard.path in live.gathered:
            (rows,) = shard.part.rows
            assert relative_error(shard.tensor.grad, whole.get_parameter(shard.name).grad[rows]) < 1e-4, shard.path
    assert float(rl.clip_grad_norm(model, 1e9)) == pytest.approx(float(rl.clip_grad_norm(whole, 1e9)), rel=1e-4)
    return list(live.gathered)


def latent_attention(folder):
    """With the local spec, on two TP ranks."""
    with stock.on_cpu(tensor_model_parallel_size=2):
        model = shake(stock.build(stock.LATENT_ARGS | {"tensor_model_parallel_size": 2}, seed=None))
        gathered = check(model, folder)
        module = model.decoder.layers[0].self_attention.linear_kv_down_proj

        # Megatron's wrapper drops `grad` once its own fused backward pass has reached a weight.
        model.zero_grad()
        with torch.enable_grad():
            rl.log_probs(model, [[1, 2]], [[3, 4]])[0].sum().backward()
            model.config.gradient_accumulation_fusion = True
            module.weight.main_grad, plain = torch.zeros_like(module.weight), module.weight.grad.clone()
            rl.log_probs(model, [[1, 2]], [[3, 4]])[0].sum().backward()
        assert plain.any() and torch.equal(module.weight.main_grad, plain) and torch.equal(module.weight.grad, plain)

        with megaroll.attach(model, **SMALL) as engine:
            if parallel_state.get_tensor_model_parallel_rank():
                module.weight.untyped_storage().resize_(0)
            with pytest.raises(megaroll.MegarollError, match="offloaded"):
                sample(engine)
    return gathered
