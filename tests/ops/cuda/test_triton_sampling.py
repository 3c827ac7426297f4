"""The sampler however its vocabulary is split, and the edits to its logits beside the host's."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Lock

import numpy as np
import pytest
import torch
from support.kernel_cases import normals
from support.results import bits
from support.triton_interpreter import INTERPRETING

import megaroll
from megaroll import SamplingParams
from megaroll.controllers.logits_processing import LogitsProcessing
from megaroll.controllers.sampling import as_array, new_metadata
from megaroll.ops import reference
from megaroll.ops.sampler_types import EDGE_MODE, LOGITS_EDIT, NO_EDIT, NOT_FINITE, NOTHING_ALLOWED, LogitsEdits

pytest.importorskip("triton")
from megaroll.models.stages.cuda import CudaStage
from megaroll.ops.cuda import sampling
from megaroll.ops.cuda.edits import LogitsEditor

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs", "graphs_on_demand")]


def entries(*each):
    return as_array([new_metadata(**{"seed": seed, "temperature": 0.8} | fields) for seed, fields in enumerate(each)])


def as_bytes(output):
    return [field.tobytes() for field in output]


def test_spans_and_candidates_change_no_bit(device, monkeypatch):
    logits = (normals(0)(3, 192) * 16).round() / 2  # with ties
    logits[1] /= 100  # too flat for its candidates to fit
    logits[2, 10:] = -torch.inf
    filters = [{}, {"temperature": 0}, {"top_k": 3}, {"top_k": 9}, {"top_p": 0.95}, {"min_p": 0.01}]
    filters += [{"top_k": 8, "top_p": 0.7}, {"top_p": 0.99, "min_p": 0.1}]
    kinds = [fields | {"row": 0} for fields in filters] + [{"row": 1, "top_p": 0.9}, {"row": 2, "top_k": 8}]
    metadata = entries(*(fields | {"mode": 2, "num_top": 2} for fields in kinds), {"row": 1}, {"row": 0, "target": 150})
    whole = sampling.sample(logits.to(device), metadata, 180, 192)
    for ours, theirs in zip(whole, reference.sample(logits, metadata, 180, 192), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)

    searched, launch = [], sampling.runtime.launch

    def noting(kernel, grid, *args, **settings):
        if kernel is sampling._gather_candidates:
            searched.extend(args[7][:, :, 2].sum(0).tolist())
        launch(kernel, grid, *args, **settings)

    for name, value in {"SPAN": 64, "LANES": 8, "MAX_CANDIDATES": 64}.items():
        monkeypatch.setattr(sampling, name, value)
    monkeypatch.setattr(sampling.runtime, "launch", noting)
    assert as_bytes(sampling.sample(logits.to(device), metadata, 180, 192)) == as_bytes(whole)
    assert [index for index, count in enumerate(searched) if count > 64] == [3, 8] and all(searched[2:10])


def test_the_edge_of_a_filter_gives_its_kept_set(device, monkeypatch):
    logits = (normals(0)(1, 180) * 16).round() / 2  # with ties
    filters = [{}, {"temperature": 0}, {"top_k": 4}, {"top_p": 0.95}, {"min_p": 0.01}, {"top_k": 8, "top_p": 0.7}]
    expected = reference.sample(
        logits, entries(*(each | {"row": 0, "mode": 2, "num_top": 180} for each in filters)), 180, 180
    )
    metadata = entries(*(each | {"row": 0, "mode": EDGE_MODE} for each in filters))
    outputs = [reference.sample(logits, metadata, 180, 180)]
    for span in (256, 64):  # the second gathers candidates
        monkeypatch.setattr(sampling, "SPAN", span)
        outputs.append(sampling.sample(logits.to(device), metadata, 180, 180))
    row = logits[0].numpy()
    for output in outputs:
        for edge_id, edge, kept in zip(output.tokens, output.log_probs, expected.top_tokens, strict=True):
            found = np.flatnonzero((row > edge) | ((row == edge) & (np.arange(180) <= edge_id)))
            assert found.tolist() == sorted(kept[kept >= 0])


def test_shards_give_every_rank_the_bits_of_the_whole(device):
    """Three ranks take turns in threads. The last has only padding."""
    logits = (normals(1)(4, 120) * 2).to(device)
    logits[1, 50] = torch.nan
    logits[2] = -torch.inf
    logits[3, [45, 70]] = 9
    kinds = [{"row": 0}, {"row": 0, "mode": 1}, {"row": 0, "mode": 2}, {"row": 1}, {"row": 2}]
    metadata = entries(*kinds, {"row": 3, "temperature": 0}, {"row": 0, "target": 39}, {"row": 0, "target": 40})
    whole = sampling.sample(logits, metadata, 75, 120)
    assert whole.tokens[3:].tolist() == [NOT_FINITE, NOTHING_ALLOWED, 45, 39, 40]
    assert sampling.works_on_shards(metadata) and not sampling.works_on_shards(entries({"row": 0, "top_p": 0.5}))
    posted, barrier, turn, sent = [None] * 3, Barrier(3, timeout=600), Lock(), []

    def run(rank):
        def gather(x):
            posted[rank] = x
            sent.append(x.nbytes)
            turn.release()
            barrier.wait()
            stacked = torch.stack(posted)
            barrier.wait()
            turn.acquire()
            return stacked

        with turn:
            shard, shards = logits[:, 40 * rank : 40 * rank + 40], sampling.Shards(rank, gather)
            return sampling.PendingSamplerOutput(shard, metadata, 75, 120, shards=shards).wait()

    with ThreadPoolExecutor(3) as pool:
        assert [as_bytes(output) for output in pool.map(run, range(3))] == [as_bytes(whole)] * 3
    assert sum(sent) == 3 * len(metadata) * 40  # bytes for each span of an entry, and none for a logit


def test_edited_logits_have_the_hosts_bits(device):
    size, prompt, generated = 2100, [5, -1, 7, 2099, 5], [7, 9, 9, 2050, 9]
    logits = (normals(2)(1, size) * 3).to(device)
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.1, "frequency_penalty": -0.7}
    everything = penalties | {"logit_bias": {9: 0.3, 5: -100, 2060: 2.5}, "min_tokens": 6}
    editor = LogitsEditor(size, 6, device)
    sampled = torch.tensor([0, generated[-1]], dtype=torch.int32, device=device)
    for slot, fields in [(1, everything), (5, {"min_tokens": 5, "frequency_penalty": 0.3}), (1, penalties)]:
        processing = LogitsProcessing(SamplingParams(**fields), frozenset({7, 11}), size)
        expected = logits[0].clone()
        processing.apply(prompt, generated, expected)
        records = np.array([NO_EDIT, processing.edit(slot, len(prompt))], LOGITS_EDIT)
        records["feed"][1] = 1
        changes = LogitsEdits(records, [processing.slot_state(slot, prompt)], [(slot, each) for each in generated[:-1]])
        metadata = entries(*[{"row": 0, "position": len(prompt) + len(generated)}] * 2)
        metadata, edited = editor.edit(logits, metadata, changes, sampled, copies_all=slot == 5)
        assert torch.equal(edited[metadata["edited_row"][1]], expected) and not torch.equal(expected, logits[0])
        assert torch.equal(edited[0], logits[0]) if slot == 5 else metadata["edited_row"][0] < 0


def test_penalties_run_ahead_with_the_bits_that_the_host_gives(device, tiny, monkeypatch):
    count = 5 if INTERPRETING else 40
    favoured = {"logit_bias": {3: 21.0, 4: 20.0, 5: 19.0}, "temperature": 0.3, "seed": 0, "logprobs_mode": "sampled"}
    params = [
        SamplingParams(
            max_tokens=count, n=2, frequency_penalty=0.9, repetition_penalty=1.05, ignore_eos=True, **favoured
        ),
        SamplingParams(max_tokens=count, min_tokens=2, stop_token_ids=[3], **favoured | {"temperature": 0}),
        SamplingParams(max_tokens=2, repetition_penalty=1e-45, logit_bias={1: 50.0}),
        SamplingParams(max_tokens=2, presence_penalty=1.5, **favoured),  # in a slot that another has used
    ]
    prompts, fed, forward = [[4, 2], [6], [1], [3]], [], CudaStage.forward
    monkeypatch.setattr(CudaStage, "forward", lambda *args: fed.append(bool(args[1].feed)) or forward(*args))
    with megaroll.load(tiny(num_hidden_layers=1), device=device, kv_cache_tokens=512, max_batch_size=4) as engine:
        runner = engine._driver.loop.runner
        with monkeypatch.context() as patch:
            patch.setattr(runner.sampler, "sample_processed", None)
            results = engine.generate(prompts, sampling_params=params)
        assert sum(fed) > count // 2
        runner.resident = runner.resident._replace(max_edited_entries=0)
        assert bits(engine.generate(prompts, sampling_params=params)) == bits(results)
    assert len(set(results[0].generated_tokens)) > 1 and results[2].generated_tokens[2:] == [3]
    assert "milder" in results[3].error
