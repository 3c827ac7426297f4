"""Workers that are foreign, that only fail, or that freeze. None of them is megaroll's."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.foreign_worker import DONE, complete, reply
from support.limits import limit
from support.router import eventually

from megaroll.router import breaker, fleet, inventory
from megaroll.router.inventory import Version
from megaroll.router.journal import WEIGHTS

COMPLETIONS = "/v1/completions"
OK = reply(200, {})


def listing(*names, adapters=()):
    return reply(200, {"data": [{"id": name} for name in names] + [{"id": name, "parent": "a"} for name in adapters]})


def freeze(exchange):
    exchange.wait_for_close()


def error_event(exchange):
    exchange.start()
    for data in (b'data: {"error": {"message": "NaN.", "code": 500}}\n\n', DONE, b""):
        exchange.chunk(data)


def test_the_model_of_most_workers_is_served_and_what_a_worker_does_not_say_is_not_held_against_it(new_worker, route):
    listings = [listing("b"), listing("a"), listing("alias", "a"), reply(404, {}), reply(200, {"data": [1, {}]})]
    workers = [new_worker() for _ in listings]
    for worker, models in zip(workers, listings, strict=True):
        worker.routes |= {"/v1/models": models, "/health": OK}
    router = route(workers, policy="round-robin")
    router.wait_for("foreign", "ready", "ready", "ready", "ready")
    assert router.workers("reason")[0] == "it serves b, but this router's model is a"
    assert router.workers("models") == [["b"], ["a"], ["a", "alias"], [], []]
    assert {router.worker_for(prompt="a") for _ in range(8)} == {worker.url for worker in workers[1:]}
    workers[0].routes["/v1/models"] = listing("a")
    router.wait_for(*["ready"] * 5)


def test_a_tie_never_changes_the_model_even_while_its_worker_is_down(pair, route):
    router = route(pair)
    pair[0].routes["/v1/models"] = listing("other")
    router.wait_for("foreign", "ready")
    pair[1].stop()
    router.wait_for("foreign", "down")
    assert router.post(COMPLETIONS, {}).status_code == router.post("/pause").status_code == 503
    router.post("/remove_worker", params={"url": pair[1].url})
    router.wait_for("ready")


def test_an_adapters_requests_go_to_the_workers_that_have_it(pair, route):
    pair[1].routes["/v1/models"] = listing("foreign", adapters=["tuned"])
    router = route(pair, policy="round-robin")
    assert router.workers("adapters") == [[], ["tuned"]]
    assert {router.worker_for(prompt="a", **{field: "tuned"}) for field in ("model", "lora_path") * 2} == {pair[1].url}
    assert {router.worker_for(prompt="a", model="foreign") for _ in range(2)} == {worker.url for worker in pair}


def test_a_restart_between_two_checks_is_noticed(pair, route):
    for worker in pair:
        worker.routes["/v1/models"] = reply(200, {"data": [{"id": "a", "owned_by": "megaroll"}]})
        worker.routes |= {"/server_info": reply(200, {"instance": "first"}), "/pause": OK}
    router = route(pair)
    assert router.post("/pause").ok
    pair[0].routes["/server_info"] = reply(200, {"instance": "second"})
    eventually(lambda: pair[0].paths() == ["/pause", "/pause"])
    router.wait_for("ready", "ready")
    assert pair[1].paths() == ["/pause"]


def test_which_version_is_the_newest():
    def newest(slot, *versions):
        return inventory.newest(slot, [Version(*version) for version in versions])

    assert newest(WEIGHTS, ("9", 2), ("9", 2), ("10", 1)) == "10"
    assert newest(WEIGHTS, ("0", 0), ("warm", 1), ("warm", 1), ("cold", 2)) == "cold"
    assert newest(("adapter", "a"), ("2", 0), ("1", 0), ("1", 0)) == "1"


FAST_FAILURES = {str(status): reply(status, {}) for status in (401, 404, 429, 500, 503)}
FAST_FAILURES |= {"no answer": lambda exchange: exchange.die(), "an error event": error_event}


@pytest.mark.parametrize("failure", FAST_FAILURES)
def test_a_worker_that_only_fails_gets_three_requests_and_fails_no_client(pair, route, monkeypatch, failure):
    monkeypatch.setattr(breaker, "_FIRST_WAIT_SECONDS", 3600)
    pair[0].routes[COMPLETIONS] = FAST_FAILURES[failure]
    router = route(pair)
    assert {router.worker_for(prompt=str(number), stream=True) for number in range(12)} == {pair[1].url}
    assert len(pair[0].paths()) == 3
    assert router.workers("state") == ["failing", "ready"] and router.metric("worker_ready") == 1
    assert "its last 3 requests failed" in router.workers("reason")[0]


def test_a_failing_worker_comes_back_after_a_trial(pair, route, monkeypatch):
    monkeypatch.setattr(breaker, "_FIRST_WAIT_SECONDS", 0.01)
    pair[0].routes[COMPLETIONS] = reply(500, {})
    router = route(pair)
    eventually(lambda: router.worker_for(prompt="a") and router.workers("state")[0] == "failing")
    pair[0].routes[COMPLETIONS] = complete
    eventually(lambda: router.worker_for(prompt="a") == pair[0].url)
    router.wait_for("ready", "ready")


def test_the_waits_between_trials_double():
    circuit = breaker.Breaker()
    assert [circuit.count_failure("status 500", 0) for _ in range(4)] == [False, False, True, False]
    trials = []
    for now in range(100):
        if circuit.is_due_for_trial(now):
            circuit.start_trial(now)
            trials.append(now)
    assert trials == [1, 3, 7, 15, 31, 61, 91]


@pytest.mark.parametrize(("failure", "status"), [("404", 404), ("500", 500), ("an error event", 200)])
def test_requests_that_fail_everywhere_shut_nobody_out(pair, route, failure, status):
    router = route(pair)
    for worker in pair:
        worker.routes[COMPLETIONS] = FAST_FAILURES[failure]
    for _ in range(4):
        answer = router.post(COMPLETIONS, {"prompt": "a"})
        assert answer.status_code == status and (status != 200 or "NaN." in answer.text)
    assert status != 404 or router.workers("state") == ["ready", "ready"]
    assert router.worker_for(messages=[])


def test_a_removed_worker_that_freezes_loses_its_requests(pair, route):
    pair[0].routes[COMPLETIONS] = freeze
    router = route(pair, health_timeout=1)
    with ThreadPoolExecutor() as pool:
        served_by = pool.submit(router.worker_for, prompt="a")
        eventually(pair[0].paths)
        router.post("/remove_worker", params={"url": pair[0].url})
        pair[0].routes["/health"] = freeze
        assert served_by.result(30) == pair[1].url


def test_a_worker_that_stays_down_loses_its_control_calls_and_then_its_requests(pair, route, monkeypatch):
    with limit("Seconds for which a router's worker may be down and keep its requests") as most:
        assert most == fleet._DOWN_SECONDS
    pair[0].routes |= {COMPLETIONS: freeze, "/pause": freeze}
    pair[1].routes["/pause"] = OK
    router = route(pair, health_timeout=1)
    with ThreadPoolExecutor() as pool:
        served_by = pool.submit(router.worker_for, prompt="a")
        eventually(pair[0].paths)
        paused = pool.submit(router.post, "/pause")
        eventually(lambda: "/pause" in pair[0].paths())
        pair[0].routes["/health"] = reply(503, {})  # its HTTP server lives, and its engine does not
        assert paused.result(30).status_code == 502 and not served_by.done()
        monkeypatch.setattr(fleet, "_DOWN_SECONDS", 0)
        assert served_by.result(30) == pair[1].url
