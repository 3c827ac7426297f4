"""Choosing an iteration, and what a damaged, incomplete or hostile checkpoint gives."""

import enum
import os
import pickle
import random
import shutil
import sys
import types

import pytest
import torch
from support import stock_megatron as stock
from support.checkpoint_runs import greedy

import megaroll
from megaroll.base.errors import CheckpointError, InvalidInputError, MegarollError, UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.source import is_complete, list_iterations, open_checkpoint

TRACKER = "latest_checkpointed_iteration.txt"


def fails(source, cause, kind=CheckpointError, **options):
    with pytest.raises(kind, match=cause) as caught:
        greedy(source, **options)
    assert "\n" not in str(caught.value)


def test_choosing_an_iteration(legacy, trained):
    for iteration, base in (("release", 100), (20, 200), (100, 10000)):
        run = legacy(iteration=iteration, rotary_base=base)

    def base_of(source, iteration=None):
        return open_checkpoint(source, iteration=iteration).architecture.rope.base

    assert list_iterations(run) == ["release", 20, 100]
    assert greedy(run) == trained().output != greedy(run, iteration=20)
    assert base_of(run, "release") == base_of(run / "release") == 100
    assert base_of(run, 20) == base_of(run, "20") == base_of(run / "iter_0000020") == 200
    for text, encoding, base in (("20\r\n", "utf-8-sig", 200), ("Release\n\n", "utf-16", 100), ("", "ascii", 10000)):
        (run / TRACKER).write_text(text, encoding)
        assert base_of(run) == base
    fails(run, "no iteration 30; choose among those it has: release, 20, 100", iteration=30)
    fails(run / "iter_0000020", "is not iteration 100", InvalidInputError, iteration=100)
    fails(run, "a step number or 'release'", InvalidInputError, iteration="best")
    (run / TRACKER).write_text("30")
    fails(run, f"no iteration 30, which its {TRACKER} names")


def test_an_iteration_that_is_still_being_written(run, trained, caplog):
    """It appears file by file, in Megatron's order, while the tracker still names the one before."""
    old, new = run / "iter_0000001", run / "iter_0000002"
    new.mkdir()
    names = sorted(os.listdir(old), key=lambda name: (name == "metadata.json", name == ".metadata", name[0] == "_"))
    for name in names:
        for size in (0, (old / name).stat().st_size // 2):
            (new / name).write_bytes((old / name).read_bytes()[:size])
            assert not is_complete(run, 2)
            fails(run, "still being written", iteration=2)
        shutil.copy(old / name, new / name)
    assert is_complete(run, 2) and open_checkpoint(run).iteration == 1
    assert "has not marked 2 as finished" in caplog.text

    (run / TRACKER).unlink()
    assert open_checkpoint(run).iteration == 2
    (new / "metadata.json").unlink()
    assert open_checkpoint(run).iteration == 1


def test_each_file_missing_or_cut_short(run, legacy, tiny, tmp_path):
    huggingface = shutil.copytree(tiny("llama"), tmp_path / "hf")
    files = [(run, path) for path in run.glob("iter_*/*")] + [(huggingface, huggingface / "model.safetensors")]
    files += [(folder := legacy(), next(folder.rglob("*.pt")))]
    for source, path in files:
        data = path.read_bytes()
        path.write_bytes(data[: len(data) // 2])
        fails(source, path.name)
        path.unlink()
        fails(source, f"{path.name}.*incomplete")
        path.write_bytes(data)


def test_what_is_no_checkpoint(tiny, tmp_path):
    fails(tmp_path / "absent", "does not exist")
    fails(tmp_path, "holds no checkpoint")
    fails(tiny("llama") / "config.json", "is a file")
    fails(tiny("llama"), "has no iterations", InvalidInputError, iteration=1)
    pointer = shutil.copytree(tiny("llama"), tmp_path / "clone")
    (pointer / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    fails(pointer, "git lfs pull")


def test_weights_that_do_not_fit_the_arguments(legacy, trained):
    state = trained().state
    fails(legacy(num_layers=3), "missing: decoder.layers.2.")
    fails(legacy(rotary_interleaved="false"), "rotary_interleaved is the text 'false'")
    fails(legacy(num_layers=1), "unused: decoder.layers.1.")
    fails(legacy(ffn_hidden_size=64), r"wrong shape: .*linear_fc1.weight is \[96, 32\], not \[128, 32\]")
    fails(legacy(state | {"output_layer.weight": torch.zeros(128, 32, dtype=torch.int8)}), "int8", UnsupportedError)
    fails(legacy({"language_model": {}}), "use_legacy_models", UnsupportedError)
    fails(legacy({"vision_model.weight": torch.zeros(1)}), "not a whole GPT model", UnsupportedError)


def test_describe_reads_no_weights(legacy, tmp_path):
    run = convert(legacy(), tmp_path / "run", to="megatron")
    facts, (path,) = describe(run), run.glob("iter_*/*.distcp")
    path.write_bytes(bytes(path.stat().st_size))
    assert describe(run) == facts
    fails(run, "distcp is damaged")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_run_no_code_and_need_no_modules(legacy, run, trained, tmp_path):
    module = types.ModuleType("in_house_trainer")
    module.Schedule = enum.Enum("Schedule", "COSINE", module=module.__name__)
    mark = tmp_path / "mark"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        source = legacy(schedule=module.Schedule.COSINE, hook=MakesFolder(mark), seen={1, 2}, path=tmp_path)
    assert greedy(source) == trained().output

    (run / "iter_0000001" / ".metadata").write_bytes(pickle.dumps(MakesFolder(mark)))
    fails(run, r"\.metadata is damaged")
    assert not mark.exists()


def test_a_pickle_cannot_point_a_tensor_at_another_file(legacy, trained):
    class Redirected:
        def __reduce__(self):
            return *torch.ones(32).__reduce_ex__(2), {"_path": __file__}

    fails(legacy(trained().state | {"decoder.final_layernorm.weight": Redirected()}), "sets attributes on a tensor")


@pytest.mark.heavy
def test_fuzzed_settings_run_or_give_our_error(trained):
    """Any value for any setting: never another exception, in the reader or in the model built from it."""
    source, rng = trained(stock.MOE_ARGS), random.Random(0)
    names = sorted({*source.args, *megatron_args.names()} - {*megatron_settings.REFUSED})
    values = [None, 0, 1, -1, 3, 2**40, 0.3, float("nan"), True, "", "rope", [], [1, 0], (2, 0), {"a": 1}]
    faults = []
    for _ in range(120):
        overrides = {rng.choice(names): rng.choice(values)}
        try:
            with megaroll.load(source.run, device="cpu", config_overrides=overrides) as engine:
                engine.generate([[1, 2]], sampling_params=megaroll.SamplingParams(max_tokens=1, seed=0))
        except MegarollError:
            pass
        except Exception as error:
            faults.append((overrides, error))
    assert not faults
