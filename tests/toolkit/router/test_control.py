"""Workers that come and go, and control calls that reach them all, now or later."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.foreign_worker import complete, reply
from support.router import eventually

from megaroll.web import CONTROL_ROUTES

UPDATE, LOAD, UNLOAD = "/update_weights_from_disk", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
OK = reply(200, {"success": True, "message": "done"})


@pytest.fixture
def new_worker(new_worker):
    def start(port=0):
        worker = new_worker(port)
        worker.routes |= dict.fromkeys(CONTROL_ROUTES, OK)
        return worker

    return start


def calls(worker):
    seen = [each for each in worker.seen if each.path != "/tokenize"]
    return [" ".join([each.path, *json.loads(each.body or "{}").values()]) for each in seen]


def test_guards(pair, route):
    router, key = route(pair, api_key="key", enable_control=False, max_body_bytes=50), {"Authorization": "Bearer key"}
    assert router.get("/health").status_code == 200
    for path in ("/metrics", "/workers", "/v1/models", "/is_paused"):
        assert router.get(path).status_code == 401
    assert router.post("/v1/completions", {}).status_code == 401
    for path in (*CONTROL_ROUTES, "/add_worker", "/remove_worker", "/pause%0A"):
        assert router.post(path, params={"url": pair[0].url}, headers=key).status_code == 403
    for path in ("/update_weights", "/pause/", "//pause", "/v1/completions/%2e%2e/%2e%2e/pause"):
        assert router.post(path, headers=key).status_code == 404
    for body in (b" " * 51, iter([b" " * 51])):
        assert router.post("/v1/completions", data=body, headers=key).status_code == 413
    assert pair[0].paths() == pair[1].paths() == []


def test_workers_are_added_and_removed(pair, route):
    router = route([])
    assert router.get("/health").status_code == router.post("/v1/completions", {}).status_code == 503
    assert router.post("/pause").status_code == 503
    for url in (pair[0].url, pair[0].url + "/v1/", pair[1].url, router.url):
        assert router.post("/add_worker", params={"url": url}).status_code == 200
    router.wait_for("ready", "ready", "down")
    assert router.workers("reason") == [None, None, "it is this router itself"]
    address = pair[0].url.removeprefix("http://")
    for url in ("", address, f"ftp://{address}", f"http://a:b@{address}", f"http://{address}999", "http://.."):
        assert router.post("/add_worker", params={"url": url}).status_code == 400

    go_on = threading.Event()
    pair[0].routes["/v1/completions"] = lambda exchange: go_on.wait(60) and complete(exchange)
    with ThreadPoolExecutor() as pool:
        served_by = pool.submit(router.worker_for, prompt="a")
        eventually(pair[0].paths)
        assert [router.post("/remove_worker", params={"url": pair[0].url}).status_code for _ in "12"] == [200, 404]
        go_on.set()
        assert served_by.result() == pair[0].url
    assert {router.worker_for(prompt="a") for _ in range(3)} == {pair[1].url}
    assert pair[0].url not in {sample.labels.get("worker") for sample in router.samples()}


def test_a_call_reaches_every_worker_and_an_update_clears_the_tree(pair, route):
    router = route(pair)
    router.worker_for(prompt=list(range(64)))
    assert router.post("/pause?mode=keep").status_code == 200 and router.metric("tree_size") == 1
    answer = router.post(UPDATE, {"model_path": "a"}).json()
    assert (answer["success"], answer["message"], router.metric("tree_size")) == (True, "done", 0)
    assert [(row["url"], row["status"]) for row in answer["workers"]] == [(worker.url, 200) for worker in pair]
    assert pair[0].paths()[1:] == pair[1].paths() == ["/pause?mode=keep", UPDATE]
    for worker, is_paused in zip(pair, (False, True), strict=True):
        worker.routes["/is_paused"] = reply(200, {"is_paused": is_paused})
    assert router.get("/is_paused").json()["is_paused"] is True


@pytest.mark.parametrize("failure", [reply(400, {}), reply(200, {"success": False}), lambda exchange: exchange.die()])
def test_a_worker_that_fails_an_update_is_reported_and_serves_nothing_until_it_has_one(pair, route, failure):
    router = route(pair)
    pair[0].routes[UPDATE] = failure
    answer = router.post(UPDATE, {"model_path": "a"})
    assert answer.status_code == 502 and pair[0].url in answer.json()["error"]["message"]
    assert [(row["state"], row["success"]) for row in answer.json()["workers"]] == [("stale", False), ("ready", True)]
    eventually(lambda: "replaying" in router.workers("reason")[0])
    assert {router.worker_for(prompt="a") for _ in range(3)} == {pair[1].url}
    pair[0].routes[UPDATE] = OK
    assert router.post(UPDATE, {"model_path": "b"}).status_code == 200
    router.wait_for("ready", "ready")
    assert calls(pair[0]) == [f"{UPDATE} a", f"{UPDATE} a", f"{UPDATE} b"]


def test_a_call_that_all_refuse_changes_nothing(pair, route, new_worker):
    router = route(pair)
    router.post(UPDATE, {"model_path": "good"})
    for worker in pair:
        worker.routes[UPDATE] = reply(400, {"error": "no such folder"})
    answer = router.post(UPDATE, {"model_path": "bad"})
    assert answer.status_code == 400 and "no such folder" in answer.json()["message"]
    router.post("/add_worker", params={"url": (late := new_worker()).url})
    router.wait_for("ready", "ready", "ready")
    assert calls(late) == [f"{UPDATE} good"]


def test_workers_that_were_away_get_what_they_missed_before_any_request(pair, route, new_worker):
    router = route(pair)
    router.post(UPDATE, {"model_path": "1"}), router.post(LOAD, {"lora_name": "old"}), router.post("/pause")
    pair[0].routes["/health"] = reply(503, {})
    router.wait_for("down", "ready")
    answer = router.post(UPDATE, {"model_path": "2"})
    assert answer.status_code == 200 and [row["status"] for row in answer.json()["workers"]] == [200, None]
    router.post(LOAD, {"lora_name": "new"}), router.post(UNLOAD, {"lora_name": "old"}), router.post("/resume")

    go_on = threading.Event()
    pair[0].seen.clear()
    pair[0].routes |= {UPDATE: lambda exchange: go_on.wait(60) and OK(exchange), UNLOAD: reply(404, {}), "/health": OK}
    eventually(lambda: UPDATE in pair[0].paths())
    assert router.workers("state") == ["catching-up", "ready"]
    assert {router.worker_for(prompt="a") for _ in range(3)} == {pair[1].url}
    assert router.post(UPDATE, {"model_path": "3"}).status_code == 200  # in the middle of the replay
    go_on.set()
    router.wait_for("ready", "ready")
    unloads, loads = [f"{UNLOAD} old", f"{UNLOAD} new"], [f"{UPDATE} 2", f"{LOAD} new"]
    assert calls(pair[0]) == [*unloads, *loads, "/resume", "/continue_generation", f"{UPDATE} 3"]

    router.post("/sleep?level=1")
    pair[1].stop()
    router.wait_for("ready", "down")
    restarted, added = new_worker(pair[1].server_port), new_worker()
    router.post("/add_worker", params={"url": added.url})
    router.wait_for("ready", "ready", "ready")
    assert calls(restarted) == calls(added) == [f"{UNLOAD} new", f"{LOAD} new", f"{UPDATE} 3", "/sleep?level=1"]


def test_all_workers_end_up_with_one_version_of_an_update_that_names_none(pair, route, new_worker):
    router = route(pair)
    for worker, version in zip(pair, "73", strict=True):
        worker.routes[UPDATE] = reply(200, {"success": True, "weight_version": version})
    assert router.post(UPDATE, {"model_path": "a"}).json()["weight_version"] == "7"
    router.post("/add_worker", params={"url": (late := new_worker()).url})
    router.wait_for("ready", "ready", "ready")
    plain, pinned = f"{UPDATE} a", f"{UPDATE} a 7"
    assert [calls(worker) for worker in (*pair, late)] == [[plain], [plain, pinned], [pinned]]
