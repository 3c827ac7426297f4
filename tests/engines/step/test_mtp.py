"""Drafting with a model's MTP layer: it computes what Megatron's and transformers' do, and changes no output."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import forked, mtp
from support import stock_megatron as stock
from support.families import ROWS
from support.mtp import Watch, drafts_of, save_with_mtp
from support.results import bits, mixed_requests
from support.running_ahead import AheadStage
from support.transfer_jobs import send_to

import megaroll
from megaroll import MegarollError, Regex, SamplingParams, rl
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.source import open_checkpoint
from megaroll.engines.scheduling import speculation
from megaroll.engines.step import mtp as mtp_step
from megaroll.engines.step import runner, shortlist

MTP = {"speculation": "mtp", "kv_cache_tokens": 2048}
LONG = SamplingParams.greedy(max_tokens=100, ignore_eos=True)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folders = {}

    def folder(family="llama", good=True, **config):
        if (key := (family, good, *config.items())) not in folders:
            folders[key] = save_with_mtp(tiny(family, **config), tmp_path_factory.mktemp(family), good)
        return folders[key]

    return folder


@pytest.fixture(scope="module")
def model(saved):
    with megaroll.load(saved(), **MTP) as engine:
        yield engine.model, engine.text_generation_controller.tokenizer


@pytest.fixture
def never_gives_up(monkeypatch):
    monkeypatch.setattr(speculation, "_MIN_MTP_ACCEPTANCE", 0)


def drafts_from(source, **options):
    with megaroll.load(source, **MTP | options) as engine:
        return drafts_of(engine)


def assert_drafts_are(drafts, logits):
    """Row i of `logits` is from hidden state i and token i + 1."""
    chances, tokens = (each.tolist() for each in logits.softmax(-1).max(-1))
    assert len(drafts) >= 5
    assert [token for _, token, _ in drafts] == [tokens[length - 2] for length, _, _ in drafts]
    assert [chance for *_, chance in drafts] == pytest.approx(
        [chances[length - 2] for length, _, _ in drafts], abs=1e-4
    )


def stock_logits(model, tokens):
    outputs = []
    hook = model.mtp.layers[0].register_forward_hook(lambda *args: outputs.append(args[-1][0]))
    ids = torch.tensor([tokens])
    model(ids, torch.arange(len(tokens))[None], None, labels=ids)
    hook.remove()
    return outputs[0][:, 0] @ model.output_layer.weight.T


@pytest.mark.parametrize("args", [stock.LLAMA_ARGS, stock.MOE_ARGS], ids=["dense", "experts"])
def test_megatrons_layers_draft_from_its_files_and_from_memory_and_go_back(args, tmp_path):
    args = args | {"mtp_num_layers": 2}
    with stock.on_cpu():
        trainer = stock.build(args)
        tokens, drafts = drafts_from(stock.save_dist(trainer, args, tmp_path / "dist"), max_batch_tokens=8)
        assert_drafts_are(drafts, stock_logits(trainer, tokens))
        assert drafts_from(stock.save_legacy([stock.weights(trainer)], args, tmp_path / "legacy")) == (tokens, drafts)
        with megaroll.attach(trainer, vocab_size=stock.VOCAB_SIZE, **MTP) as engine:
            assert drafts_of(engine) == (tokens, drafts)
            trainer.mtp.layers[0].eh_proj.weight.mul_(-1)  # as a step of training would
            same, newer = drafts_of(engine)
            assert same == tokens and newer != drafts
            assert_drafts_are(newer, stock_logits(trainer, tokens))
        saved = rl.save_checkpoint(trainer, tmp_path / "saved", 1)
        convert(convert(saved, tmp_path / "hf", to="hf"), tmp_path / "back", to="megatron")
        for folder in (saved, tmp_path / "back" / "iter_0000000"):
            copy = stock.build(args, seed=1)
            assert stock.load_dist(copy, folder)["args"].mtp_num_layers == 2
            torch.testing.assert_close(stock.weights(copy), stock.weights(trainer), rtol=0, atol=0)


@pytest.mark.heavy
@pytest.mark.parametrize("family", [name for name in ROWS if re.match("deepseek_v3|glm4_moe|qwen3_next|qwen3_5", name)])
def test_a_familys_layer_matches_transformers_and_converts_both_ways(saved, family, tmp_path):
    folder = saved(family, good=False)
    tokens, drafts = drafts_from(folder, max_batch_tokens=8)
    assert_drafts_are(drafts, mtp.reference_logits(folder, tmp_path, tokens))
    back = convert(convert(folder, tmp_path / "megatron", to="megatron"), tmp_path / "back", to="hf")
    assert drafts_from(back) == (tokens, drafts)
    own = re.compile(r"mtp\.(?!layers)|.*\.(enorm|hnorm|eh_proj|shared_head.norm)\.")
    ours, theirs = (set(filter(own.match, load_file(each / "model.safetensors"))) for each in (back, folder))
    assert ours == theirs and len(ours) == 4
    prompts, params = mixed_requests(3, max_tokens=20)
    with megaroll.load(saved(family), **MTP) as engine, megaroll.load(saved(family), speculation=False) as plain:
        watch = Watch(engine)
        found, expected = (bits(each.generate(prompts, sampling_params=params)) for each in (engine, plain))
    assert found == expected and watch.counts["accepted"]


@pytest.mark.parametrize(
    "options",
    [{}, {"max_batch_size": 2, "block_size": 1}, {"kv_cache_tokens": 128, "block_size": 5, "max_batch_tokens": 9}],
    ids=str,
)
def test_it_changes_no_bit(new_engine, options):
    prompts, params = mixed_requests(13, max_tokens=30)
    params[1] = SamplingParams(seed=1, max_tokens=9, structured_output=Regex("[a-f]+-xyz"))
    params[7] = SamplingParams(seed=1, max_tokens=9, logits_processor=lambda _, logits: logits.neg_())
    engine = new_engine(**MTP | options)
    watch = Watch(engine)
    expected = bits(new_engine(speculation=False).generate(prompts, sampling_params=params))
    assert bits(engine.generate(prompts, sampling_params=params)) == expected
    assert watch.counts["accepted"] and watch.counts["rejected"]
    assert engine.scheduler.num_preemptions or "kv_cache_tokens" not in options


@pytest.mark.parametrize("fields", [{}, {"logit_bias": {3: 0.5}}], ids=["plain", "processed"])
def test_a_good_layer_saves_most_steps(new_engine, fields):
    engine = new_engine(**MTP)
    watch = Watch(engine)
    engine.generate([[5, 6, 7]], sampling_params=SamplingParams.greedy(max_tokens=100, ignore_eos=True, **fields))
    assert watch.counts["steps"] < 50 and watch.counts["deep"]


def test_a_layer_that_misses_soon_stops_running(saved):
    with megaroll.load(saved(good=False), **MTP) as engine:
        watch = Watch(engine)
        engine.generate([[5, 6, 7]], sampling_params=LONG)
        assert watch.counts["mtp_passes"] < 30 and watch.counts["steps"] > 95
        watch.counts.clear()
        engine.score([[1, 2]], [[3, 4]])
        assert watch.counts["steps"] and not watch.counts["mtp_passes"]


def test_the_layer_keeps_up_while_a_large_batch_runs_ahead(saved, monkeypatch, never_gives_up):
    """The last sequence of a batch drafts as if it had been alone."""
    prompt = list(range(5, 26))
    with megaroll.load(saved(good=False), **MTP) as engine:
        _, alone = drafts_of(engine, prompt, 40)
    for module in (runner, mtp_step):
        monkeypatch.setattr(module, "new_stage", AheadStage)
    with megaroll.load(saved(good=False), **MTP) as engine:
        watch = Watch(engine)
        engine.score([[1] * 40], [[2]])  # a step without the layer, which still changes the block tables
        params = [SamplingParams.greedy(max_tokens=count, ignore_eos=True) for count in [40] + [25] * 16]
        engine.generate([prompt] + [[token] for token in range(16)], sampling_params=params)
    assert watch.counts["ahead"] > 20 and len(watch.drafts) > 10 and set(watch.drafts) <= set(alone)


def test_a_shortlist_learns_the_tokens_that_come_up(new_engine, monkeypatch):
    monkeypatch.setattr(shortlist, "_MIN_VOCAB_SIZE", 0)
    monkeypatch.setattr(shortlist, "_SHARE", 2)
    expected = new_engine(speculation=False).generate([[5, 6, 7]], sampling_params=LONG)
    engine = new_engine(**MTP)
    watch = Watch(engine)
    assert bits(engine.generate([[5, 6, 7]], sampling_params=LONG)) == bits(expected)
    tokens = [5, 6, 7, *expected[0].generated_tokens]
    rare = [(length, token) for length, token, _ in watch.drafts if token >= 160]
    assert any(tokens[length] == token for length, token in rare)
    assert all(token in tokens[:length] for length, token in rare)


def test_the_layer_follows_updates_and_outlasts_those_without_it(saved, tiny, tmp_path):
    first, second = saved(good=False), saved(good=False, seed=1)
    expected = {folder: drafts_from(folder) for folder in (first, second)}
    megatron = open_checkpoint(first).with_mtp()
    without = {name: each for name, each in load_file(first / "model.safetensors").items() if ".layers.2." not in name}
    with megaroll.load(first, **MTP) as engine:
        for source, folder in [
            (second, second),
            ({name: megatron.read(name) for name in megatron.tensors}, first),
            (iter(load_file(second / "model.safetensors").items()), second),
            (rl.training_model(first), first),
            (tiny(), first),
            (without, first),
            (rl.training_model(tiny()), first),
        ]:
            engine.sleep(2)
            engine.update_weights(source)
            engine.wake()
            assert drafts_of(engine) == expected[folder]
        for sent, folder in ((second, second), (first, first), (tiny(), first)):
            send_to(engine, rl.training_model(sent))
            assert drafts_of(engine) == expected[folder]
    with megaroll.load(first) as engine:  # an engine that does not draft has no use for them
        engine.update_weights(load_file(second / "model.safetensors"))
        assert engine.model.mtp is None and drafts_of(engine)[0] == expected[second][0]


def test_a_training_model_keeps_the_layer_as_it_is(saved, tiny, tmp_path):
    trainer = rl.training_model(saved())
    optimizer = torch.optim.AdamW(trainer.parameters(), 1e-4)
    torch.cat(rl.log_probs(trainer, [[1, 2]], [[3, 4]])).sum().backward()
    rl.finalize_grads(trainer)
    optimizer.step()
    rl.save_checkpoint(trainer, tmp_path, 1, optimizer=optimizer)
    rl.load_checkpoint(trainer, tmp_path, optimizer=optimizer)
    before, after = (open_checkpoint(source).with_mtp() for source in (saved(), tmp_path))
    unchanged = {name for name in before.tensors if before.read(name).equal(after.read(name))}
    assert unchanged == {name for name in before.tensors if name.startswith("mtp.")} != set()
    with megaroll.attach(trainer, **MTP) as engine:
        assert drafts_of(engine) == drafts_from(tmp_path)


def test_layers_that_are_absent_or_damaged_stop_only_drafting(saved, tiny, tmp_path, caplog):
    with pytest.raises(MegarollError, match="this model has none"):
        megaroll.load(tiny(), **MTP)
    with pytest.raises(MegarollError, match=r"speculation.*ngram"):
        megaroll.load(tiny(), speculation="eagle")
    with pytest.raises(MegarollError, match="MTP layers of a HybridModel"):
        open_checkpoint(tiny("nemotron_h")).architecture.of_mtp_layer()
    folder = save_with_mtp(tiny(), tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.2.self_attn.k_proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(MegarollError, match=r"MTP layer 0 .*missing: .*k_proj"):
        megaroll.load(folder, **MTP)
    megaroll.load(folder, speculation="ngram").close()
    convert(folder, tmp_path / "copy", to="hf")
    assert "prediction layers are left out" in caplog.text
    assert not json.loads((tmp_path / "copy" / "config.json").read_text()).get("num_nextn_predict_layers")


@pytest.mark.heavy
def test_every_layout_drafts_alike(saved, tmp_path):
    layouts = {
        "TP": ("llama", {"tensor_parallel": 2}),
        "PP": ("llama", {"pipeline_parallel": 2}),
        "EP": ("qwen3_moe", {"expert_parallel": 2}),
    }
    folders = {family: (saved(family), saved(family, seed=1)) for family in ("llama", "qwen3_moe")}
    jobs = {name: (2, mtp.on_layout, *folders[f], tmp_path / name, layout) for name, (f, layout) in layouts.items()}
    found = forked.run(tmp_path, jobs)
    alone = {family: mtp.on_layout(*pair, tmp_path / family, {}) for family, pair in folders.items()}
    for name, (family, _) in layouts.items():
        results, *drafted = alone[family]
        assert [rank[0] for rank in found[name]] == [results] * 2
        for (tokens, drafts), (their_tokens, theirs) in zip(drafted, found[name][0][1:], strict=True):
            assert tokens == their_tokens and theirs[0] == drafts[0]
            # Replicas that share experts draft one token a step, and so at other lengths too.
            assert theirs == drafts or name == "EP"


@pytest.mark.heavy
@pytest.mark.parametrize("untied", [True, False], ids=["untied", "tied"])
def test_megatrons_layers_on_the_last_of_two_stages(untied, tmp_path):
    args = stock.LLAMA_ARGS | {"mtp_num_layers": 1, "untie_embeddings_and_output_weights": untied}
    with stock.on_cpu():
        saved = stock.save_dist(stock.build(args), args, tmp_path / "dist")
    first, last = forked.run(tmp_path, {"PP": (2, mtp.on_megatrons_stages, args, saved, tmp_path / "run")})["PP"]
    before, after = drafts_from(saved), drafts_from(tmp_path / "run")
    assert first["plain"][0] == before[0] and first["before"] == before
    assert first["after"] == first["updated"] == after != before
    assert first["table"] == last["table"]
