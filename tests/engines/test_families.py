"""What makes a family done, for every row of support/families.py.

test_combinations.py and ops/cuda/test_triton_families.py take their cases from the same table.
"""

import functools
import warnings

import pytest
import torch
from safetensors.torch import load_file
from support import family_ranks, forked
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, assert_matches, greedy
from support.families import ROWS, cases, unless_refused
from support.lora import peft_log_probs, save_peft
from support.new_blocks import sample, training_log_probs
from support.results import bits, mixed_requests
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import LoRARequest, SamplingParams, rl
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.lazy import in_memory
from megaroll.checkpoints.source import open_checkpoint
from megaroll.engines.weights.sources import megatron_tensors
from megaroll.models.stages import factory
from megaroll.models.stages.cpu import CpuStage

SMALL = {"device": "cpu", "kv_cache_tokens": 512}
LAYOUTS = {"tp2": {"tensor_parallel": 2}, "pp2": {"pipeline_parallel": 2}, "ep2": {"expert_parallel": 2}}


def reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def log_probs_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def output(tiny):
    return functools.cache(lambda name: greedy(tiny(name), kv_cache_tokens=512))


@pytest.fixture(scope="module")
def samples(tiny):
    @functools.cache
    def of(name, **config):
        with megaroll.load(tiny(name, **config), **SMALL) as engine:
            return sample(engine)

    return of


@pytest.fixture(scope="module")
def iteration(tiny, tmp_path_factory):
    return functools.cache(
        lambda name: convert(tiny(name), tmp_path_factory.mktemp(name) / "run", to="megatron") / "iter_0000000"
    )


@pytest.mark.parametrize("name", ROWS)
@torch.no_grad()
def test_it_matches_transformers(tiny, output, name):
    assert open_checkpoint(tiny(name)).unknown_settings == {}
    assert_matches(output(name), functools.partial(log_probs_of, reference(tiny(name))), 5e-4)


@pytest.mark.parametrize("name", ROWS)
@torch.no_grad()
def test_it_converts_both_ways(tiny, output, iteration, tmp_path, name):
    with unless_refused(name, "convert"):
        assert greedy(iteration(name), kv_cache_tokens=512) == output(name)
        back = convert(iteration(name), tmp_path / "back", to="hf")
        ours, theirs = (load_file(each / "model.safetensors") for each in (back, tiny(name)))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        model = reference(back)
        assert_matches(output(name), functools.partial(log_probs_of, model), 5e-4)


@pytest.mark.parametrize("name", cases(heavy=True, only=lambda row: row.stock))
def test_it_matches_unmodified_megatron(output, iteration, name):
    folder = iteration(name)
    if callable(logits := ROWS[name].stock):
        return assert_matches(output(name), lambda tokens: logits(folder, tokens).log_softmax(-1), 5e-4)
    common = torch.load(folder / "common.pt", weights_only=False)
    assert common["megaroll"]["version"] == 1, "Megatron's arguments should say all of this model"
    with stock.on_cpu():
        theirs = stock.build(vars(common["args"]))
        stock.load_dist(theirs, folder)
        assert_matches(output(name), functools.partial(stock.log_probs, theirs), 5e-4)


@pytest.mark.parametrize("name", cases(heavy=True))
def test_batches_chunks_the_cache_and_preemption_change_no_bit(tiny, name, monkeypatch):
    prompts, params = mixed_requests(8, max_tokens=24)
    with unless_refused(name, "invariance"), megaroll.load(tiny(name), prefix_caching=False, **SMALL) as solo:

        def sibling(**options):
            return type(solo)(solo.text_generation_controller, max_length=128, **options)

        assert type(solo._driver.loop.runner.stage) is CpuStage
        expected = [
            result
            for prompt, each in zip(prompts, params, strict=True)
            for result in bits(solo.generate([prompt], sampling_params=each))
        ]
        with sibling(kv_cache_tokens=4096) as roomy:
            assert bits(roomy.generate(prompts, sampling_params=params)) == expected
            again = roomy.generate(prompts, sampling_params=params)
            assert bits(again) == expected and any(result.num_cached_tokens for result in again)
        with sibling(kv_cache_tokens=128, block_size=4, max_batch_tokens=7) as cramped:
            assert bits(cramped.generate(prompts, sampling_params=params)) == expected
            assert cramped.scheduler.num_preemptions
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        with sibling(kv_cache_tokens=4096) as general:
            assert bits(general.generate(prompts, sampling_params=params)) == expected


@pytest.fixture(scope="module")
def on_ranks(request, tiny, tmp_path_factory):
    """The layouts of all selected cases, in one job for each number of ranks."""
    jobs = {}
    for item in request.session.items:
        if item.originalname == test_every_layout_has_the_same_bits_and_gradient.__name__:
            name, ranks = (item.callspec.params[each] for each in ("name", "ranks"))
            layouts = dict(LAYOUTS) if ranks == 2 else {"tp4": {"tensor_parallel": 4}}
            if open_checkpoint(tiny(name)).architecture.experts is None:
                layouts.pop("ep2", None)
            jobs |= {(name, ranks, key): (ranks, family_ranks.run, tiny(name), layouts[key]) for key in layouts}
    return forked.run(tmp_path_factory.mktemp("ranks"), jobs)


@pytest.mark.parametrize(("name", "ranks"), cases(2, heavy=True) + cases(4, heavy=True, costly=True))
def test_every_layout_has_the_same_bits_and_gradient(tiny, on_ranks, name, ranks):
    samples, values, norm = family_ranks.run(tiny(name), {})
    found = {key[2]: results for key, results in on_ranks.items() if key[:2] == (name, ranks)}
    assert found
    for layout, results in found.items():
        if words := ROWS[name].refused.get(layout, ROWS[name].refused.get("layouts")):
            assert all(isinstance(result, str) and words in result for result in results), layout
        else:
            assert results == [(samples, values, pytest.approx(norm, rel=1e-4))] * ranks, layout


def in_megatrons_names(model, architecture, value_of):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = {
        name: value_of(parameters[name]) if name in parameters else torch.zeros_like(tensor)
        for name, tensor in model.state_dict().items()
    }
    found = megatron_tensors({name: in_memory(tensor) for name, tensor in tensors.items()}, architecture)
    return {name: tensor.read() for name, tensor in found.items()}


@pytest.mark.parametrize("name", cases(heavy=True))
def test_training_has_the_engines_bits_and_the_gradients_of_transformers(tiny, samples, tmp_path, name):
    with unless_refused(name, "training"):
        ours, theirs = rl.training_model(tiny(name), device="cpu"), reference(tiny(name))
        values = training_log_probs(ours, samples(name))
        assert [each.tolist() for each in values] == [log_probs for _, _, log_probs in samples(name)]
        torch.cat(values).sum().backward()
        for prompt, tokens, _ in samples(name):
            rows = log_probs_of(theirs, prompt + tokens[:-1])[len(prompt) - 1 :]
            rows.gather(1, torch.tensor(tokens)[:, None]).sum().backward()
        # A family may shift a gain as it is read, which a gradient does not follow.
        shifts = in_megatrons_names(theirs, ours.architecture, torch.zeros_like)
        expected = in_megatrons_names(
            theirs, ours.architecture, lambda each: torch.zeros_like(each) if each.grad is None else each.grad
        )
        for path, parameter in ours.named_parameters():
            grad = expected[path] - shifts[path]
            tolerance = 1e-4 + 1e-3 * grad.abs().max().item()
            torch.testing.assert_close(parameter.grad.to_dense(), grad, atol=tolerance, rtol=0, msg=path)

        with megaroll.load(rl.save_checkpoint(ours, tmp_path, 1), **SMALL) as saved:
            assert sample(saved) == samples(name)


@pytest.mark.parametrize("name", cases(heavy=True))
def test_an_attached_engine_follows_its_trainer(tiny, samples, name):
    with unless_refused(name, "attach"):
        model, other = (rl.training_model(each, device="cpu") for each in (tiny(name), tiny(name, seed=1)))
        with megaroll.attach(model, kv_cache_tokens=512) as engine:
            assert sample(engine) == samples(name)
            model.load_state_dict(other.state_dict())
            assert sample(engine) == samples(name, seed=1) != samples(name)


@pytest.mark.parametrize("name", cases(heavy=True))
def test_updates_give_the_bits_of_a_fresh_engine(tiny, samples, name):
    new = tiny(name, seed=1)
    with unless_refused(name, "updates"), megaroll.load(tiny(name), **SMALL) as engine:
        trainer = rl.training_model(new, device="cpu")
        stored = load_file(new / "model.safetensors")
        for source in (new, stored, reference(new), trainer, trainer.state_dict()):
            engine.update_weights(tiny(name))
            assert sample(engine) == samples(name)
            engine.update_weights(source)
            assert sample(engine) == samples(name, seed=1) != samples(name)


@pytest.mark.parametrize("name", cases(heavy=True))
def test_adapters_match_peft(tiny, tmp_path, name):
    peft = pytest.importorskip("peft")

    def generate(engine, folder):
        lora = folder and LoRARequest(folder.name, 1 + len(engine.list_loras()), folder)
        if lora:
            engine.add_lora(lora)
        params = SamplingParams.greedy(max_tokens=4, ignore_eos=True, lora=lora)
        return engine.generate([PROMPT], sampling_params=params)[0]

    def assert_near(result, model):
        assert result.generated_log_probs == pytest.approx(peft_log_probs(model, result)[-4:], abs=5e-4)

    theirs = save_peft(tiny(name), tmp_path / "theirs", target_modules=list(ROWS[name].lora_targets))
    with unless_refused(name, "adapters"), megaroll.load(tiny(name), **SMALL) as engine:
        adapted = generate(engine, tmp_path / "theirs")
        assert adapted.generated_log_probs != generate(engine, None).generated_log_probs
        assert_near(adapted, theirs)

        with unless_refused(name, "trained adapters"):
            model = rl.training_model(tiny(name), device="cpu")
            rl.add_lora(model, rank=4)
            generator = torch.Generator().manual_seed(0)
            for factor in model.lora.parameters():
                factor.data.normal_(0, 0.1, generator=generator)
            trained = generate(engine, folder := rl.save_checkpoint(model, tmp_path / "ours", 1))
            assert rl.log_probs(model, [PROMPT], [trained.generated_tokens])[0].tolist() == trained.generated_log_probs
            with warnings.catch_warnings(action="ignore"):
                assert_near(trained, peft.PeftModel.from_pretrained(reference(tiny(name)), folder))
