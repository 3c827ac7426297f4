"""Clipping, resuming, adapters, environments and `explain_mismatch` on two real ranks, in one launch."""

import functools

import pytest
import torch
from support import forked, rl_loop, stock_megatron, training

from megaroll import rl

pytestmark = pytest.mark.heavy

CLIPPED = [("gpt", "tp"), ("windowed", "tp"), ("gpt", "pp"), ("moe", "ep"), ("moe", "tp"), ("gpt", "dp")]
RESUMED = {
    "tp": ("gpt", {"layout": "tp", "dtype": "bfloat16"}),
    "pp": ("gpt", {"layout": "pp"}),
    "ep": ("moe", {"layout": "ep", "dtype": "bfloat16"}),
    "lora": ("llama", {"layout": "tp", "lora": True}),
}
FRUGAL = {"recompute": True, "max_batch_tokens": 24, "sequence_parallel": True}
ADAPTED = [
    ("gpt", "tp", {}),
    ("gpt", "tp", FRUGAL),
    ("windowed", "tp", FRUGAL),
    ("llama", "pp", FRUGAL),
    ("moe", "ep", FRUGAL),
]
ADAPTED_STOCK = [("llama", "vpp"), ("gpt", "dp")]
EXPLAINED = [("gpt", "tp"), ("llama", "vpp"), ("moe", "ep")]


@functools.cache
def adapter_gradients(runs, name):
    wholes = rl_loop.randomize(rl.add_lora(rl.training_model(runs / name), rank=3, alpha=5))
    with stock_megatron.on_cpu():
        return rl_loop.merged_gradients(stock_megatron.build(training.MODELS[name]), wholes, 5 / 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("loop")


@pytest.fixture(scope="module")
def launched(runs, folder):
    jobs = {("clipped", name, layout): (rl_loop.clipped, runs / name, layout) for name, layout in CLIPPED}
    for key, (name, settings) in RESUMED.items():
        jobs["resumed", key] = rl_loop.interrupted, runs / name, folder / key, settings
        other = settings | {"layout": "pp" if settings["layout"] == "tp" else "tp"}
        jobs["moved", key] = rl_loop.saved_again, runs / name, folder / key / "whole", folder / key / "moved", other
    for index, (name, layout, settings) in enumerate(ADAPTED):
        jobs["adapted", index] = rl_loop.adapted, runs / name, layout, adapter_gradients(runs, name), settings
    for index, (name, layout) in enumerate(ADAPTED_STOCK, len(ADAPTED)):
        jobs["adapted", index] = rl_loop.adapted_stock, runs, name, layout, adapter_gradients(runs, name)
    jobs |= {("environments", layout): (rl_loop.with_environments, runs / "moe", layout) for layout in ("pp", "ep")}
    jobs |= {("explained", *case): (rl_loop.explained, runs, *case) for case in EXPLAINED}
    return forked.run(folder, {key: (2, *job) for key, job in jobs.items()})


@pytest.mark.parametrize(("name", "layout"), CLIPPED)
def test_the_norm_is_that_of_one_stock_model(launched, runs, name, layout):
    expected = torch.nn.utils.get_total_norm(torch.load(runs / f"{name}.pt")["grads"].values()).item()
    first, second = launched["clipped", name, layout]
    assert first == second == pytest.approx((expected, 0.5), rel=1e-5)


@pytest.mark.parametrize("key", RESUMED)
def test_a_resumed_run_is_the_uninterrupted_one(launched, folder, key):
    for whole, parts in launched["resumed", key]:
        assert parts == whole and whole[1][0].unfinished
    assert rl_loop.stored(folder / key / "parts/iter_0000003") == rl_loop.stored(folder / key / "whole/iter_0000003")


@pytest.mark.parametrize("key", RESUMED)
def test_another_layout_gets_the_same_state_and_every_group_once(launched, folder, key):
    assert rl_loop.stored(folder / key / "moved/iter_0000003") == rl_loop.stored(folder / key / "whole/iter_0000003")
    replicas = launched["resumed", key][: 2 if key == "ep" else 1]
    for rollouts in launched["moved", key]:
        assert rollouts.unfinished == [group for whole, _ in replicas for group in whole[-1][0].unfinished]


@pytest.mark.parametrize(
    "index", range(len(ADAPTED + ADAPTED_STOCK)), ids=lambda at: str([*ADAPTED, *ADAPTED_STOCK][at])
)
def test_an_adapter_is_exact_and_has_the_gradients_of_a_merged_stock_model(launched, index):
    for error, is_exact in launched["adapted", index]:
        assert error < 1e-4 and is_exact


@pytest.mark.parametrize("layout", ["pp", "ep"])
def test_concurrent_environments_change_no_token(launched, layout):
    first, second = launched["environments", layout]
    assert len(first[0]) == 4 and first == [first[0]] * 3
    assert second == ([[]] * 3 if layout == "ep" else first)


@pytest.mark.parametrize(("name", "layout"), EXPLAINED)
def test_every_rank_learns_where_the_gap_opens(launched, name, layout):
    layers = training.MODELS[name]["num_layers"]
    for before, after in launched["explained", name, layout]:
        assert before.first_layer is None and list(before.causes) == ["padded vocabulary"]
        assert len(before.layer_gaps) == layers + 2
        assert after.first_layer == f"decoder.layers.{layers - 2}" and "added code" in after.causes
