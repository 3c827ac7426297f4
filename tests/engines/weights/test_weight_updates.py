"""`update_weights`, `sleep` and `wake`, in one process."""

import shutil
import threading
from pathlib import Path

import pytest
import torch
from support.results import bits
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.checkpoints.lazy import FileTensor

PROMPT = list(range(1, 41))
LONG = SamplingParams(seed=0, max_tokens=12, ignore_eos=True)
LAST = "model.layers.1.mlp.down_proj.weight"


def outputs(engine):
    return bits(engine.generate([PROMPT], sampling_params=LONG))


def fresh(folder, **options):
    with megaroll.load(folder, **options) as engine:
        return outputs(engine)


def hf_tensors(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def through_one_buffer(tensors):
    buffer = torch.empty(max(tensor.numel() for tensor in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)


@pytest.fixture
def engine(tiny):
    with megaroll.load(tiny()) as engine:
        yield engine


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])  # test_families.py has the others
def test_every_source_gives_the_bits_of_a_fresh_engine(tiny, tmp_path, family):
    old, new = tiny(family), tiny(family, seed=1)
    model, expected = rl.training_model(new), fresh(new)
    rl.save_checkpoint(model, tmp_path, 3)
    rl.save_checkpoint(rl.training_model(old), tmp_path, 4)
    hf = hf_tensors(new)
    with megaroll.load(old) as engine, megaroll.load(new) as other:
        before = outputs(engine)
        for source in (new, hf, through_one_buffer(hf), model, other.model, list(model.state_dict().items())):
            engine.update_weights(source)
            assert outputs(engine) == expected != before
            engine.update_weights(tmp_path)
            assert outputs(engine) == before
        assert engine.weight_version == 12
        engine.update_weights(tmp_path, iteration=3, version=70)
        assert outputs(engine) == expected and engine.generate([[1]])[0].weight_versions[0] == 70


def test_weights_keep_the_precision_that_they_come_in_unless_dtype_was_given(tiny):
    for dtype in ("auto", "bfloat16"):
        with megaroll.load(tiny(dtype=torch.bfloat16), dtype=dtype) as engine:
            engine.update_weights(tiny(seed=1))
            assert outputs(engine) == fresh(tiny(seed=1), dtype=dtype)


def test_a_running_request_keeps_its_tokens_and_goes_on_under_the_new_weights(tiny):
    with megaroll.load(tiny(), speculation=False) as engine:
        ((old_tokens, old_values, *_),) = outputs(engine)
        for number, chunk in enumerate(engine.stream([PROMPT], sampling_params=LONG), 1):
            if number == 5:
                engine.update_weights(tiny(seed=1))
            result = chunk.result
        assert result.weight_versions == [0] * 5 + [1] * 7
        assert (result.generated_tokens[:5], result.generated_log_probs[:5]) == (old_tokens[:5], old_values[:5])
        assert outputs(engine) == fresh(tiny(seed=1))
    with megaroll.load(tiny(seed=1)) as engine:
        (scored,) = engine.score([PROMPT], [result.generated_tokens])
    assert result.generated_log_probs[5:] == scored.generated_log_probs[5:]


def test_updates_beside_another_thread_never_mix_weights(engine, tiny):
    folders, results, done = [tiny(), tiny(seed=1)], [], threading.Event()

    def generate():
        while not done.is_set() or not results:
            results.extend(engine.generate([PROMPT], sampling_params=LONG))

    thread = threading.Thread(target=generate)
    thread.start()
    try:
        for version in range(1, 9):
            engine.update_weights(folders[version % 2])
    finally:
        done.set()
        thread.join()
    with megaroll.load(folders[1]) as odd:
        for result in results:
            scores = [each.score([PROMPT], [result.generated_tokens])[0].generated_log_probs for each in (engine, odd)]
            assert result.generated_log_probs == [scores[v % 2][at] for at, v in enumerate(result.weight_versions)]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: {name: value for name, value in tensors.items() if name != LAST}, f"{LAST} is missing"),
        (lambda tensors: tensors | {"model.extra": tensors[LAST]}, "model.extra is unknown"),
        (lambda tensors: tensors | {LAST: tensors[LAST].T}, r"\[96, 64\], not \[64, 96\]"),
        (lambda tensors: tensors | {LAST: tensors[LAST].long()}, "int64"),
        (lambda tensors: tensors | {LAST: tensors[LAST].log()}, "NaN"),
        (lambda tensors: tensors | {"lm_head.weight": tensors["lm_head.weight"][:300]}, "300 rows for 320"),
        (lambda tensors: [*tensors.items(), (LAST, tensors[LAST])], "twice"),
        (lambda tensors: list(tensors.values()), "pairs"),
        (lambda tensors: 3, "int"),
        (lambda tensors: "/no/such/run", "does not exist"),
    ],
)
def test_a_bad_update_leaves_the_old_weights_whole(engine, tiny, spoil, cause):
    with pytest.raises(MegarollError, match=cause):
        engine.update_weights(spoil(hf_tensors(tiny(seed=1))))
    assert outputs(engine) == fresh(tiny()) and engine.weight_version == 0


def test_so_does_another_model_or_a_file_that_vanishes_halfway(engine, tiny, tmp_path, monkeypatch):
    with pytest.raises(MegarollError, match="layernorm_epsilon"):
        engine.update_weights(tiny(seed=1, rms_norm_eps=0.1))
    with pytest.raises(MegarollError, match="leave iteration out"):
        engine.update_weights(hf_tensors(tiny(seed=1)), iteration=3)
    folder, fill, reads = shutil.copytree(tiny(seed=1), tmp_path / "copy"), FileTensor.fill, []

    def delete_after_some(*arguments):
        reads.append(fill(*arguments))
        if len(reads) == 10:
            (folder / "model.safetensors").unlink()

    monkeypatch.setattr(FileTensor, "fill", delete_after_some)
    with pytest.raises(MegarollError, match="Cannot read"):
        engine.update_weights(folder)
    assert outputs(engine) == fresh(tiny())


def test_sleep_and_wake(engine, tiny):
    before = outputs(engine)
    request_id = engine.scheduler.add_request(prompt_tokens=PROMPT, sampling_params=LONG)
    engine.step()
    engine.sleep()
    engine.sleep()
    for call in (lambda: outputs(engine), engine.step, engine.run_engine):
        with pytest.raises(MegarollError, match="wake"):
            call()
    engine.wake()
    engine.wake()
    engine.run_engine()
    assert bits([engine.scheduler.completed_request_pool[request_id]]) == before == outputs(engine)

    engine.sleep(level=2)
    engine.wake()
    with pytest.raises(MegarollError, match="update_weights"):
        outputs(engine)
    engine.sleep()
    engine.update_weights(tiny(seed=1))
    engine.wake()
    assert outputs(engine) == fresh(tiny(seed=1))
    with pytest.raises(MegarollError, match="level"):
        engine.sleep(3)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_sleep_gives_the_memory_back(tiny):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    # 34 MB of embeddings, and 16 MB of KV cache once it is full.
    wide = {"vocab_size": 132_000, "tie_word_embeddings": True, "head_dim": 128}
    with megaroll.load(tiny(**wide), kv_cache_tokens=4096) as engine:
        engine.generate([[first] * 250 for first in range(16)], sampling_params=SamplingParams(max_tokens=1))
        awake = resident()
        engine.sleep()
        asleep = resident()
        engine.sleep(level=2)
        assert awake - asleep > 15e6 and asleep - resident() > 30e6
