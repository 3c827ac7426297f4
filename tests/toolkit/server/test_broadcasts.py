"""A trainer broadcasts its weights in buckets, as slime and miles do. A request sees the old ones or the new."""

import socket

import pytest
import torch
from support.command import MEGAROLL
from support.limits import limit
from support.router import eventually, routing
from support.server import serving
from support.sglang_trainer import KEPT_SETS, Broadcaster, buckets_of, kept_sets_of, scores_of, unpacked
from support.traffic import LONG, bits_of, completion, expected_bits, frozen_midway, later

import megaroll
from megaroll import SamplingParams
from megaroll.cli.serve import ServerFlags

PROMPT = list(range(10, 50))
SHORT = {"seed": 2, "max_tokens": 5}
CONTROL = ["--enable-control", "--trainer-host", "127.0.0.1"]


@pytest.fixture
def trainer(server, root):
    server.post("/update_weight_version", {"new_version": "0"})
    yield Broadcaster([server])
    server.send("/resume")
    server.post("/update_weights_from_disk", {"model_path": str(root / "first")})


@pytest.fixture(scope="module")
def bits(engine, second_engine):
    return {name: expected_bits(each, PROMPT, **SHORT) for name, each in (("old", engine), ("new", second_engine))}


def serves(server):
    found = bits_of(server.post("/v1/completions", completion(PROMPT, **SHORT)))
    return found, server.get("/get_weight_version")["weight_version"]


def test_slimes_update_ends_with_its_pause(server, trainer, root, bits):
    assert serves(server) == (bits["old"], "0")  # which fills the prefix cache
    server.post("/pause_generation", {})
    server.get("/flush_cache")
    other_stage = Broadcaster([server], "slime-pp_1")
    *early, last = buckets_of(root / "second", 3)
    trainer.send_all(early, weight_version="1")
    held = later(serves, server)
    server.wait_for(num_requests_waiting=1)
    other_stage.send_all([last], weight_version="1")
    server.post("/continue_generation", {})
    assert held.result() == (bits["new"], "1")
    other_stage.close()


def test_miles_update_has_a_beginning_and_an_end(server, trainer, root, engine, second_engine, bits):
    running = frozen_midway(server, completion(PROMPT[:3], **LONG | {"n": 8}))
    server.post("/pause_generation", {"mode": "retract"})
    server.post("/begin_weight_update", {"selector": "all"})
    trainer.send_all(buckets_of(root / "second", 2), selector="all")
    server.post("/update_weight_version", {"new_version": "step 7", "abort_all_requests": False})
    assert server.get("/model_info")["weight_version"] == "0"
    server.post("/end_weight_update", {})
    server.post("/continue_generation", {})
    assert serves(server) == (bits["new"], "step 7")
    tokens, log_probs = bits_of(running.result())[0]
    first, last = (each.score([PROMPT[:3]], [tokens])[0].generated_log_probs for each in (engine, second_engine))
    assert (log_probs[0], log_probs[-1]) == (first[0], last[-1])
    assert "No weight update is open" in server.send("/end_weight_update", {}).text


def test_without_a_pause_the_last_tensor_ends_an_update(server, trainer, root, bits):
    first, second = buckets_of(root / "second", 2)
    trainer.send_all([first], weight_version="3")
    assert serves(server) == (bits["old"], "0")
    trainer.send_all([second], weight_version="3")
    assert serves(server) == (bits["new"], "3")


def test_mtp_layers_after_the_last_tensor_open_no_update(server, trainer, root, bits):
    mtp = [("mtp.fc.weight", torch.ones(4, 8))]
    for folder, name, version in (("second", "new", "1"), ("first", "old", "2")):
        trainer.send_all(buckets_of(root / folder, 2))
        (late,) = trainer.send(mtp)
        assert late.json()["message"] == "The weights are updated."
        assert serves(server) == (bits[name], version)


def test_the_rest_of_a_dropped_update_does_not_complete_the_next(server, trainer, root, bits):
    first, second = buckets_of(root / "second", 2)
    spoilt = [(name, tensor * torch.nan) for name, tensor in first]
    rest = buckets_of(root / "first", 2)[1]
    statuses = [trainer.send(bucket)[0].status_code for bucket in (spoilt, rest, first)]
    assert serves(server) == (bits["old"], "0")
    assert statuses == [400, 400, 200]
    trainer.send_all([second])
    assert serves(server) == (bits["new"], "1")


def test_halves_of_two_updates_make_none(server, trainer, root, bits):
    first, second = buckets_of(root / "second", 2)
    for between, version in ((lambda: server.post("/pause_generation", {}), "1"), (lambda: None, "2")):
        server.post("/pause_generation", {})
        trainer.send_all([first], weight_version="1")
        between()
        trainer.send_all([second], weight_version=version)
        refused = server.send("/continue_generation", {})
        assert (refused.status_code, refused.json()["success"]) == (400, False)
        assert serves(server) == (bits["old"], "0")


def test_a_bad_tensor_or_a_dead_trainer_leaves_the_old_weights(server, trainer, root, bits):
    first, second = buckets_of(root / "second", 2)
    server.post("/pause_generation", {})
    trainer.send_all([first, second])
    trainer.send([("model.no_such.weight", torch.ones(3))])
    assert "no_such" in server.send("/continue_generation", {}).json()["message"]
    server.post("/pause_generation", {})
    (refused,) = trainer.send([(name, tensor * torch.nan) for name, tensor in first + second])
    assert refused.status_code == 400
    assert "was dropped" in server.send("/continue_generation", {}).text
    trainer.send_all([first])
    (answer,) = trainer.announce(second)
    trainer.die()
    assert answer.result().status_code == 400
    server.post("/pause_generation", {})
    server.post("/continue_generation", {})
    assert serves(server) == (bits["old"], "0")


def test_the_server_dials_only_listed_hosts_and_loads_no_pickle(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        group = {"master_port": listener.getsockname()[1], "rank_offset": 1, "world_size": 2, "backend": "gloo"}
        for host in ("localhost", "127.1", "2130706433", "::ffff:127.0.0.1", "127.0.0.1 "):  # all are that socket
            refused = server.send("/init_weights_update_group", group | {"master_address": host})
            assert refused.status_code == 403 and "--trainer-host" in refused.text
        from_page = {"headers": {"Origin": server.url}}
        assert (
            server.send("/init_weights_update_group", group | {"master_address": "127.0.0.1"}, **from_page).status_code
            == 403
        )
        with pytest.raises(BlockingIOError):
            listener.accept()
    refused = server.send("/update_weights_from_tensor", {"serialized_named_tensors": ["gARLAS4="]})
    assert refused.status_code == 400 and "pickle" in refused.text
    assert "NCCL" in server.send("/init_weight_transfer_engine", {"init_info": {}}).text


@pytest.mark.heavy
def test_an_update_in_place_and_the_time_limit(root, bits):
    first, second = buckets_of(root / "second", 2)
    with limit("Seconds for which the server waits for a trainer, by default") as seconds:
        assert ServerFlags().transfer_seconds == seconds
    with serving(root / "first", *CONTROL, "--update-in-place", "--transfer-seconds", 8) as server:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            group = {"master_address": "127.0.0.1", "master_port": silent.getsockname()[1], "backend": "gloo"}
            refused = server.send("/init_weights_update_group", group | {"rank_offset": 1, "world_size": 2})
            assert refused.status_code == 400
        assert serves(server) == (bits["old"], "0")

        trainer = Broadcaster([server])
        server.post("/pause_generation", {})
        trainer.send_all([first])
        held = later(server.post, "/v1/completions", completion(PROMPT, **SHORT))
        assert held.result()["choices"][0]["finish_reason"] == "abort"  # once the trainer has been silent for too long
        assert "no bucket came for 8 s" in server.send("/continue_generation", {}).text
        assert server.send("/v1/completions", completion(PROMPT)).status_code == 503
        assert server.send("/health_generate", method="GET").status_code == 503

        server.post("/pause_generation", {})
        trainer.send_all([first], weight_version="2")
        held = later(serves, server)
        server.wait_for(num_requests_waiting=1)
        trainer.send_all([second], weight_version="2")
        server.post("/continue_generation", {})
        assert held.result() == (bits["new"], "2")


@pytest.mark.heavy
def test_a_round_of_slime_on_servers_of_several_ranks_behind_the_router(tiny):
    """Every other layer of the model is dense."""
    old, new = (tiny("qwen3_moe", decoder_sparse_step=2, num_hidden_layers=4, seed=seed) for seed in (0, 1))
    sampling = {"temperature": 0.8, "top_p": 0.7, "ignore_eos": True}
    with (
        serving(old, *CONTROL, "--tp", 2, launcher=(MEGAROLL,)) as sharded,
        serving(old, *CONTROL) as single,
        routing([], worker_hosts=["127.0.0.0/24"], policy="round-robin") as router,
        megaroll.load(new, device="cpu", num_threads=1) as engine,
    ):
        servers = [sharded, single]
        assert [server.get("/get_server_info")["tp_size"] for server in servers] == [2, 1]
        trainer = Broadcaster(servers)
        for server in servers:
            assert router.post("/workers", {"url": server.url, "worker_type": "regular"}).ok
            server.post("/pause_generation", {})
        trainer.send_all(buckets_of(new, 3), weight_version="1")
        for server in servers:
            server.post("/continue_generation", {})
        eventually(lambda: router.workers("weight_version") == ["1", "1"])
        router.wait_for("ready", "ready")

        asked = {"logprobs_mode": "sampled", "top_logprobs": 320, "routed_experts": True}
        (expected,) = engine.generate([PROMPT], sampling_params=SamplingParams(**sampling, **asked, **SHORT))
        body = {"input_ids": PROMPT, "return_logprob": True, "return_routed_experts": True}
        body["sampling_params"] = sampling | KEPT_SETS | {"sampling_seed": 2, "max_new_tokens": 5}
        for start in (0, 0, 41, 41):  # each server has its turn
            reply = router.post("/generate", body | {"routed_experts_start_len": start}).json()
            assert scores_of(reply) == (expected.generated_tokens, expected.generated_log_probs)
            assert kept_sets_of(reply) == [sorted(top) for top in expected.generated_top_logprobs]
            routes = unpacked(reply["meta_info"]["routed_experts"]).reshape(len(PROMPT) + 4 - start, 4, 3)
            assert routes[:, 1::2].tolist() == expected.routed_experts[start:] and not routes[:, ::2].any()
        assert router.workers("requests") == [2, 2]

        chat = {"messages": [{"role": "user", "content": "a"}], "input_ids": PROMPT, "return_meta_info": True}
        (choice,) = single.post("/v1/chat/completions", chat | sampling | SHORT | {"return_routed_experts": True})[
            "choices"
        ]
        assert (
            unpacked(choice["meta_info"]["routed_experts"]).reshape(-1, 4, 3)[:, 1::2].tolist()
            == expected.routed_experts
        )

        single.post("/pause_generation", {})
        waiting = later(single.post, "/generate", body)
        single.wait_for(num_requests_waiting=1)
        single.post("/abort_request", {"abort_all": True})
        assert "routed_experts" not in waiting.result()["meta_info"] and kept_sets_of(waiting.result()) == []
        trainer.close()
