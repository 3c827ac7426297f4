"""Whatever runs beside it and on whatever layout, each token has the bits that it has alone under its weights."""

import dataclasses
import json
import os
import re
from collections import Counter
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import combinations, families, forked, rl_loop
from support.lora import save_peft
from support.mtp import save_with_mtp
from support.tiny_qwen_vl import save_tiny_qwen_vl
from support.tiny_vlm import IMAGE_TOKEN, save_tiny_vlm

import megaroll
from megaroll import LoRARequest

SEEDS = int(os.environ.get("MEGAROLL_TEST_SEEDS", 1))  # for each case on several ranks
# Ranks: (model, TP, PP, EP). Ranks left over are data-parallel.
CASES = {
    1: [("dense", 1, 1, 1), ("experts", 1, 1, 1), ("vision", 1, 1, 1)],
    2: [("dense", 1, 2, 1), ("experts", 1, 1, 2), ("vision", 2, 1, 1)],
    4: [("dense", 2, 1, 1), ("experts", 1, 2, 2), ("vision", 2, 2, 1), ("granite", 2, 1, 2)],
}
FEATURES = [
    *("preempted for blocks", "chunked a prompt", "copied a shared block"),
    *("accepted a draft token", "rejected a draft token", "accepted a forced token", "mixed adapters in a step"),
    *("aborted after some tokens", "slept with open requests", "hit the cache", "spanned an update", "scored"),
    *("had an image", "finished a structure", "was refused", "had an adapter and an image", "had added tokens"),
]
ONCE_A_GAME = ["fcfs", "priority", "lpm", "left a stream"]  # too few games run on several ranks to be sure of these
ALL = [(world, *case) for world, cases in CASES.items() for case in cases]
PRECISIONS = {"bfloat16": (("compute_dtype", "bfloat16"),), "int8": (("quantization", "int8"),)}
ALL += [(2, "dense-int8", 1, 2, 1), (2, "vision-bfloat16", 2, 1, 1), (4, "experts-bfloat16-int8", 2, 1, 2)]
ALL += [(1, "mrope", 1, 1, 1), (4, "mrope", 1, 2, 2)]
TRAINED = [case for case in ALL if "int8" not in case[1]]  # a training pass never quantizes
PRECISIONS["mtp"] = (("speculation", "mtp"),)
ALL += [(1, "windows-mtp", 1, 1, 1), (2, "windows-mtp", 1, 2, 1)]
FEATURES += ["drafted with an MTP layer", "gave back a block"]


def seeds_of(case):
    return range(first := 10_000 * ALL.index(case), first + SEEDS * (4 if case[0] == 1 else 1))


def save_adapters(base, root):
    """As PEFT saves them. The third adds tokens, and the fourth holds another model's embeddings."""
    generator, weights = torch.Generator().manual_seed(0), load_file(base / "model.safetensors")
    rows, hidden = next(weight.shape for name, weight in weights.items() if "embed_tokens" in name)
    targets = ["self_attn.[qv]_proj", "(self_attn.[ko]|mlp.(gate|down))_proj", "self_attn.o_proj", "self_attn.q_proj"]

    def random(*shape):
        return torch.randn(shape, generator=generator) / 5

    adapters = []
    for number, target in enumerate(targets, 1):
        found = {name: re.search(rf"layers\.\d+\.{target}", name) for name in weights if "vision" not in name}
        shapes = {f"model.{match[0]}": weights[name].shape for name, match in found.items() if match}
        (folder := root / str(number)).mkdir()
        if number == 3:
            shapes["lm_head"] = rows + 2, hidden
            added = {f"{side}_embeddings": random(2, hidden) for side in ("input", "output")}
            save_file(added, folder / "new_embeddings.safetensors")
        tensors = {"model.embed_tokens.weight": random(rows, hidden)} if number == 4 else {}
        for name, (outputs, inputs) in shapes.items():
            tensors |= {f"{name}.lora_A.weight": random(4, inputs), f"{name}.lora_B.weight": random(outputs, 4)}
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
        adapters.append(LoRARequest(str(number), number, folder))
    return adapters


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    folders = {
        "dense": [tiny(), tiny(seed=1)],
        "experts": [tiny("qwen3_moe"), tiny("qwen3_moe", seed=1)],
        "granite": [tiny("granitemoe"), tiny("granitemoe", seed=1)],
        "vision": [save_tiny_vlm("clip", tmp_path_factory.mktemp("clip"), seed) for seed in (0, 1)],
        "mrope": [save_tiny_qwen_vl("qwen3_vl_moe", tmp_path_factory.mktemp("qwen"), seed) for seed in (0, 1)],
    }
    models = {
        name: combinations.Model(
            pair, save_adapters(pair[0], tmp_path_factory.mktemp("adapters")), name in ("vision", "mrope")
        )
        for name, pair in folders.items()
    }
    windows = [
        tiny("qwen2", seed=seed, use_sliding_window=True, sliding_window=9, max_window_layers=1) for seed in (0, 1)
    ]
    with_mtp = [save_with_mtp(folder, tmp_path_factory.mktemp("mtp")) for folder in windows]
    models["windows"] = models["dense"]._replace(folders=with_mtp)
    for name in (case[1] for case in ALL):
        base, *precisions = name.split("-")
        models[name] = models[base]._replace(precision=sum((PRECISIONS[each] for each in precisions), ()))
    return models


@pytest.fixture(scope="module")
def played(models, tmp_path_factory):
    """For each case, what `combinations.play_all` gave on each rank."""
    jobs = {}
    for case in ALL:
        layout = dict(zip(("tensor_parallel", "pipeline_parallel", "expert_parallel"), case[2:], strict=True))
        jobs[case] = case[0], combinations.play_all, models[case[1]], layout, seeds_of(case)
        if case in TRAINED:
            jobs["training", case] = case[0], combinations.train_once, models[case[1]], layout, seeds_of(case)[-1]
    here = {case: [play(*arguments)] for case, (world, play, *arguments) in jobs.items() if world == 1}
    return here | forked.run(tmp_path_factory.mktemp("ranks"), {c: job for c, job in jobs.items() if c not in here})


PLAIN = {"prefix_caching": False, "speculation": False, "max_length": combinations.MAX_LENGTH, "kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def solo(models):
    """For each model, a fresh engine on each set of weights, without prefix caching or speculative decoding."""
    with ExitStack() as stack:
        yield {
            name: [
                stack.enter_context(megaroll.load(folder, **dict(model.precision) | PLAIN)) for folder in model.folders
            ]
            for name, model in models.items()
        }


def alone(engine, outcome, start):
    """The sample in a call of its own, made to begin with the first `start` tokens of `outcome`."""
    ask = outcome.ask

    def force(generated, logits):
        if len(generated) < start:
            logits.fill_(-torch.inf)[outcome.tokens[len(generated)]] = 0

    if outcome.scored:
        return combinations.call(engine.score, [ask], [outcome.tokens], lora=ask.params.lora)[0].serialize()
    params = dataclasses.replace(ask.params, n=outcome.sample_index + 1, logits_processor=force if start else None)
    return combinations.call(engine.generate, [ask], sampling_params=params)[-1].serialize()


def check(engines, outcome):
    result, ours, start = outcome.result, list(zip(outcome.tokens, outcome.log_probs, strict=True)), 0
    if result is None:  # it does not say where its versions change, so each takes all the tokens that it explains
        for version in outcome.versions if ours else ():
            theirs = alone(engines[version % 2], outcome, start)
            pairs = list(zip(theirs["generated_tokens"], theirs["generated_log_probs"], strict=True))
            while start < len(ours) and pairs[start : start + 1] == [ours[start]]:
                start += 1
        assert start == len(ours)
        return

    versions = result["weight_versions"]
    assert (result["generated_tokens"], result["generated_log_probs"]) == (outcome.tokens, outcome.log_probs)
    assert len(versions) == len(ours) and versions == sorted(versions) and set(versions) <= set(outcome.versions)
    for version, count in Counter(versions).items() or [(0, 0)]:
        theirs, part = alone(engines[version % 2], outcome, start), slice(start, start + count)
        for name in ("generated_tokens", "generated_log_probs", "generated_top_logprobs"):
            assert (result[name] or [])[part] == (theirs[name] or [])[part], name
        start += count
    if result["finish_reason"] == "abort":
        return
    for name in ("prompt_tokens", "generated_tokens", "generated_text", "finish_reason", "error"):
        assert result[name] == theirs[name], name
    if versions and versions[-1] == outcome.versions[0]:
        assert all(result[name] == theirs[name] for name in ("prompt_log_probs", "routed_experts"))
    elif result["prompt_log_probs"]:  # an update may come between two chunks of the prompt
        either = zip(*(alone(engine, outcome, 0)["prompt_log_probs"] for engine in engines), strict=True)
        assert all(value in pair for value, pair in zip(result["prompt_log_probs"], either, strict=True))


@pytest.mark.parametrize("case", ALL, ids=lambda case: "{}-ranks-{}-tp{}-pp{}-ep{}".format(*case))
def test_each_token_has_its_solo_bits(played, solo, models, case):
    for seed in seeds_of(case):
        shared, checked = played[case][0][seed][0], []
        for rank in played[case]:
            assert rank[seed][0] == shared, f"seed {seed}"
            checked += [outcome for outcome in rank[seed][1] if outcome not in checked]
        for outcome in shared + checked:
            try:
                check(solo[case[1]], outcome)
                if outcome.result:
                    assert bool(outcome.result["error"]) == (outcome.ask.params.lora == models[case[1]].adapters[-1])
            except AssertionError as error:
                error.add_note(f"seed {seed}: {outcome}")
                raise


@pytest.mark.parametrize("case", TRAINED, ids=lambda case: "{}-ranks-{}-tp{}-pp{}-ep{}".format(*case))
def test_the_training_pass_has_the_solo_bits_whatever_its_options(played, solo, models, case):
    asks, continuations, _, entropies, grad, norm = combinations.train_once(models[case[1]], None, seeds_of(case)[-1])
    scored = combinations.call(solo[case[1]][0].score, asks, continuations)
    for found in played["training", case]:
        assert found[2] == [result.generated_log_probs for result in scored] and found[3] == entropies
        assert found[5] == pytest.approx(norm, rel=1e-4)
    assert played["training", case][0][4] == pytest.approx(grad, abs=1e-4 * max(map(abs, grad)))


@pytest.mark.parametrize("name", families.cases(heavy=True, costly=True))
def test_each_family_has_its_solo_bits(tiny, tmp_path, name):
    pytest.importorskip("peft")
    row, folders = families.ROWS[name], [tiny(name), tiny(name, seed=1)]
    targets = [] if "adapters" in row.refused else [row.lora_targets, row.lora_targets[:1]]
    for number, each in enumerate(targets, 1):
        save_peft(folders[0], tmp_path / str(number), seed=number, target_modules=list(each))
    adapters = [LoRARequest(str(number), number, tmp_path / str(number)) for number in range(1, len(targets) + 2)]
    with families.unless_refused(name, "combinations"), ExitStack() as stack:
        games = combinations.play_all(combinations.Model(folders, adapters, False), {}, range(2 * SEEDS))
        engines = [stack.enter_context(megaroll.load(folder, **PLAIN)) for folder in folders]
        for shared, own, _ in games.values():
            assert any(outcome.tokens for outcome in shared)
            for outcome in shared + own:
                check(engines, outcome)
                if outcome.result:  # the last adapter has no folder
                    assert bool(outcome.result["error"]) == (outcome.ask.params.lora == adapters[-1])


@pytest.mark.parametrize("several_ranks", [False, True])
def test_every_feature_fired(played, several_ranks):
    fired = Counter()
    games = (game for case in ALL if (case[0] > 1) == several_ranks for rank in played[case] for game in rank.values())
    for shared, _, counts in games:
        fired += counts
        for outcome in (outcome for outcome in shared if outcome.result):
            result, params, ran = outcome.result, outcome.ask.params, bool(outcome.tokens)
            fired["hit the cache"] += result["num_cached_tokens"] > 0 and not outcome.scored
            fired["spanned an update"] += len(set(result["weight_versions"])) > 1
            fired["scored"] += ran and outcome.scored
            fired["was refused"] += result["error"] is not None
            fired["had an image"] += (
                seen := ran and bool(outcome.ask.images) and IMAGE_TOKEN in result["prompt_tokens"]
            )
            fired["had an adapter and an image"] += seen and params.lora is not None
            fired["had added tokens"] += ran and params.lora is not None and params.lora.id == 3
            guided = params.structured_output is not None and not outcome.scored
            fired["finished a structure"] += guided and result["finish_reason"] == "stop"
    wanted = FEATURES if several_ranks else FEATURES + ONCE_A_GAME
    assert [feature for feature in wanted if not fired[feature]] == []


@pytest.mark.parametrize("name", ["dense", "vision"])
def test_calls_from_several_threads_keep_their_solo_bits(models, solo, name):
    for seed in range(SEEDS):
        outcomes = combinations.play_in_threads(models[name], seed)
        assert any(outcome.tokens for outcome in outcomes)
        for outcome in outcomes:
            check(solo[name], outcome)


@pytest.mark.parametrize("seed", range(2 * SEEDS))
def test_rollouts_under_an_adapter_in_training_keep_the_trainers_bits(models, seed):
    checked = rl_loop.play_with_adapter(models["dense"], seed)
    assert checked and all(found == expected for found, expected in checked)
