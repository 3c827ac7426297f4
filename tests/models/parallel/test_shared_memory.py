"""Ranks on one host. Killed and frozen ones are in tests/engines/test_layouts.py and tests/faults/."""

import sys

import pytest
from support import forked
from support import shared_memory_ranks as ranks

from megaroll.base import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory and pins ranks")
LAYOUTS = ("tensor_parallel", "pipeline_parallel", "expert_parallel")
SETTINGS = [*(("shared", layout) for layout in LAYOUTS), *zip(("off", "forbidden", "no room"), LAYOUTS, strict=True)]
UNPINNED = ("off", "OpenMP", "by the user", "all threads", "attach")


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3_moe", num_experts=16, num_experts_per_tok=4)


@pytest.fixture(scope="module")
def on_two(folder, tmp_path_factory):
    jobs = {
        "collectives": (ranks.wrong_collectives,),
        "unequal": (ranks.sum_of_unequal_sizes,),
        "messages": (ranks.messages_arrive_in_order,),
        "waits": (ranks.waits_that_rank_1_never_ends,),
        **{(setting, layout): (ranks.generate, folder, {layout: 2}, setting) for setting, layout in SETTINGS},
        **{how: (ranks.placement, folder, how) for how in ("pinned", *UNPINNED)},
        "left": (ranks.segments_left,),
    }
    return forked.run(tmp_path_factory.mktemp("ranks"), {name: (2, *job) for name, job in jobs.items()})


@pytest.fixture(scope="module")
def alone(folder):
    return ranks.generate(folder, {})[0]


def test_collectives_have_torchs_bits_on_any_threads_and_after_a_long_wait(on_two):
    assert on_two["collectives"] == [[], []]


@pytest.mark.parametrize("world", [3, pytest.param(8, marks=pytest.mark.heavy)])
def test_so_they_do_on_more_ranks(tmp_path, world):
    assert forked.run(tmp_path, {"job": (world, ranks.wrong_collectives)})["job"] == [[]] * world


def test_ranks_that_are_out_of_step_get_no_sum(on_two):
    assert all("different sizes" in error for error in on_two["unequal"])


def test_short_and_long_messages_arrive_in_order(on_two):
    assert on_two["messages"] == [[True, True]] * 2


def test_a_waiting_rank_sleeps_and_answers_ctrl_c(on_two):
    assert on_two["waits"][0] == [True, True]


@pytest.mark.parametrize(("setting", "layout"), SETTINGS)
def test_a_call_needs_no_gloo_and_has_the_same_bits_with_it(on_two, alone, setting, layout):
    assert on_two[setting, layout] == [(alone, setting == "shared")] * 2


@pytest.mark.heavy
def test_two_hosts_share_memory_within_each_and_use_gloo_between(folder, alone, tmp_path):
    jobs = {name: (4, ranks.generate, folder, {"tensor_parallel": 2, name: 2}, "two hosts") for name in LAYOUTS[1:]}
    assert forked.run(tmp_path, jobs) == {name: [(alone, True)] * 4 for name in jobs}


def test_closed_engines_leave_no_segment(on_two):
    assert on_two["left"] == [set(), set()]


@pytest.mark.skipif(machine.usable_cores() < 2, reason="needs two cores")
def test_ranks_divide_the_cores_until_the_engine_closes(on_two):
    shares = []
    for before, ((share,), num_cores), after in on_two["pinned"]:
        assert after == before and num_cores == before[1]
        shares += share
    assert {tuple(sorted(shares))} == before[0]


@pytest.mark.parametrize("how", UNPINNED)
def test_ranks_stay_where_their_user_or_trainer_has_them(on_two, how):
    assert all(before == during == after for before, during, after in on_two[how])
