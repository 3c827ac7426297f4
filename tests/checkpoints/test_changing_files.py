"""A read never mixes two versions of a file, however the second one arrives."""

import os
import shutil

import pytest
import torch
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT
from support.lora import save_megatron, save_peft

import megaroll
from megaroll.base.errors import CheckpointError
from megaroll.checkpoints import adapter_formats
from megaroll.checkpoints.adapters import read_adapter
from megaroll.checkpoints.huggingface import reader as hf_reader
from megaroll.checkpoints.lazy import FileTensor
from megaroll.checkpoints.megatron import torch_dist
from megaroll.checkpoints.source import open_checkpoint

CHANGED = "changed while it was read"


def renamed_over(new, old):
    staged = shutil.copy2(new, old.with_name("staged"))
    os.replace(staged, old)


def rewritten_with_its_old_times(new, old):
    status = old.stat()
    old.write_bytes(new.read_bytes())
    os.utime(old, ns=(status.st_atime_ns, status.st_mtime_ns))


def change_all(change, new, old):
    for file in sorted(new.rglob("*")):
        if file.is_file():
            change(file, old / file.relative_to(new))


def change_at_call(monkeypatch, owner, name, number, change):
    """Run `change` just before call `number` of a function, as another process might."""
    function, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == number:
            change()
        return function(*arguments)

    monkeypatch.setattr(owner, name, counted)


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    """By format, two folders with the same files and other weights."""
    root = tmp_path_factory.mktemp("versions")
    for seed in (0, 1):
        shutil.copytree(tiny(seed=seed), root / "safetensors" / str(seed))
        folder = shutil.copytree(tiny(seed=seed), root / "bin" / str(seed))
        state = {name: tensor.read() for name, tensor in hf_reader.open_weights(folder).items()}
        torch.save(state, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        with stock.on_cpu():
            model = stock.build(stock.LLAMA_ARGS, seed)
            stock.save_dist(model, stock.LLAMA_ARGS, root / "torch_dist" / str(seed))
        stock.save_legacy([model.state_dict_for_save_checkpoint()], stock.LLAMA_ARGS, root / "legacy" / str(seed))
    return lambda kind: (root / kind / "0", root / kind / "1")


def output(engine):
    (result,) = engine.generate([PROMPT], sampling_params=megaroll.SamplingParams.greedy(max_tokens=3))
    return result.generated_log_probs


@pytest.mark.parametrize("change", [renamed_over, rewritten_with_its_old_times])
@pytest.mark.parametrize("kind", ["safetensors", "bin", "torch_dist", "legacy"])
def test_weights_that_change_halfway(kind, change, versions, tmp_path, monkeypatch):
    old, new = versions(kind)
    folder = shutil.copytree(old, tmp_path / "model")
    with megaroll.load(folder, device="cpu") as engine:
        before = output(engine)
        change_at_call(monkeypatch, FileTensor, "fill", 6, lambda: change_all(change, new, folder))
        with pytest.raises(CheckpointError, match=CHANGED):
            engine.update_weights(folder)
        assert output(engine) == before
        engine.update_weights(folder)
        after = output(engine)
        engine.update_weights(new)
        assert output(engine) == after != before
    change_at_call(monkeypatch, FileTensor, "fill", 6, lambda: change_all(change, old, folder))
    with pytest.raises(CheckpointError, match=CHANGED):
        megaroll.load(folder, device="cpu")


@pytest.mark.parametrize(
    ("kind", "owner", "name"), [("safetensors", hf_reader, "open_weights"), ("torch_dist", torch_dist, "_extents")]
)
def test_a_folder_that_changes_between_its_description_and_its_weights(
    kind, owner, name, versions, tmp_path, monkeypatch
):
    old, new = versions(kind)
    folder = shutil.copytree(old, tmp_path / "model")
    change_at_call(monkeypatch, owner, name, 1, lambda: change_all(renamed_over, new, folder))
    with pytest.raises(CheckpointError, match=CHANGED):
        open_checkpoint(folder)


def test_a_link_that_moves_to_another_version(versions, tmp_path):
    old, new = versions("safetensors")
    link = tmp_path / "latest"
    link.symlink_to(old)
    checkpoint = open_checkpoint(link)
    link.unlink()
    link.symlink_to(new)
    with pytest.raises(CheckpointError, match=CHANGED):
        checkpoint.read("decoder.final_layernorm.weight")


@pytest.mark.parametrize("kind", ["safetensors", "bin", "bridge", "nemo"])
def test_an_adapter_that_changes_halfway(kind, tiny, tmp_path, monkeypatch):
    architecture = open_checkpoint(tiny()).architecture
    old, new = tmp_path / "old", tmp_path / "new"
    for seed, folder in enumerate((old, new)):
        if kind in ("bridge", "nemo"):
            save_megatron(architecture, folder, kind=kind, seed=seed)
        else:
            save_peft(tiny(), folder, seed=seed, safetensors=kind == "safetensors")
    opener = (torch_dist, "open_torch_dist") if kind in ("bridge", "nemo") else (adapter_formats, "_peft_tensors")
    for owner, name, number in ((FileTensor, "fill", 3), (*opener, 1)):
        change_at_call(monkeypatch, owner, name, number, lambda: change_all(renamed_over, new, old))
        with pytest.raises(CheckpointError, match=CHANGED):
            read_adapter(old, architecture, 16, 0)
    assert read_adapter(old, architecture, 16, 0).digest == read_adapter(new, architecture, 16, 0).digest
