"""What slime and miles ask of a router."""

import openai
import pytest
from support.foreign_worker import reply
from support.router import eventually

from megaroll import MegarollError
from megaroll.web.hosts import AllowedHosts

OK = reply(200, {})


def test_workers_register_and_leave(pair, route):
    router = route([], worker_hosts=["127.0.0.1"])
    ids = [router.post("/workers", {"url": each.url, "worker_type": "regular"}).json()["worker_id"] for each in pair]
    assert (router.workers("id"), router.workers("state")) == (ids, ["ready", "ready"])
    assert router.get(f"/workers/{ids[1]}").json()["url"] == pair[1].url
    assert router.post("/workers", {"url": pair[0].url, "worker_type": "prefill"}).status_code == 400
    assert [router.call("DELETE", f"/workers/{ids[0]}").status_code for _ in range(2)] == [200, 404]
    assert router.worker_for(prompt="a") == pair[1].url


def test_only_listed_hosts_may_register(pair, route):
    unlisted = pair[0].url.replace("127.0.0.1", "localhost")
    router = route([], worker_hosts=["127.0.0.1"])
    assert router.post("/workers", {"url": unlisted}).status_code == 403
    assert router.post("/add_worker", params={"url": unlisted}).status_code == 403
    assert "--worker-host" in route([]).post("/workers", {"url": pair[0].url}).text
    locked = route([pair[1]], worker_hosts=["127.0.0.1"], enable_control=False)
    assert locked.post("/workers", {"url": pair[0].url}).status_code == 403
    assert locked.call("DELETE", f"/workers/{locked.workers('id')[0]}").status_code == 403
    assert router.workers("url") == [] and locked.workers("url") == [pair[1].url]


def test_allowed_hosts():
    hosts = AllowedHosts("--flag", ["Trainer-0", "192.0.2.0/25", "2001:db8::/64"])
    assert [hosts.check(each) for each in ("TRAINER-0", "192.0.2.127", "[2001:db8::1]")] == [
        "trainer-0",
        "192.0.2.127",
        "2001:db8::1",
    ]
    for host in ("trainer-0.example", "192.0.2.128", "192.0.2.1.example", "2001:db8::1%1", ""):
        with pytest.raises(MegarollError, match="--flag"):
            hosts.check(host)
    for entry in ("http://trainer-0", "trainer-0:80", "192.0.2.1/24", ""):
        with pytest.raises(MegarollError, match="--flag takes"):
            AllowedHosts("--flag", [entry])


def test_one_model(pair, route):
    cards = [{"id": "foreign"}, {"id": "team/tuned", "parent": "foreign"}]
    pair[1].routes["/v1/models"] = reply(200, {"data": cards})
    client = openai.OpenAI(base_url=f"{route(pair).url}/v1", api_key="none", max_retries=0)
    assert [client.models.retrieve(card["id"]).to_dict() for card in cards] == cards
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("../../flush_cache")


def test_workers_that_a_trainer_updates_together_are_never_stale(pair, route, caplog):
    version = ["0"]
    for worker in pair:
        worker.routes["/v1/models"] = reply(200, {"data": [{"id": "a", "owned_by": "megaroll"}]})
        worker.routes["/server_info"] = lambda exchange: exchange.reply(200, {"weight_version": version[0]})
    router = route(pair)
    for number in "123":
        router.worker_for(prompt=list(range(64)))
        version[0] = number
        eventually(lambda: router.workers("weight_version") == version * 2)
    assert "stale" not in caplog.text and router.workers("state") == ["ready", "ready"]


def test_a_worker_that_finishes_an_update_later_need_not_wait_for_its_next_check(pair, route):
    for worker, version in zip(pair, "01", strict=True):
        worker.routes["/v1/models"] = reply(200, {"data": [{"id": "a", "owned_by": "megaroll"}]})
        worker.routes["/server_info"] = reply(200, {"weight_version": version})
    router = route(pair[:1], health_interval=3600)
    router.post("/add_worker", params={"url": pair[1].url})
    router.wait_for("stale", "ready")
    pair[0].routes["/server_info"] = pair[1].routes["/server_info"]
    router.wait_for("ready", "ready")


def test_a_late_worker_sleeps_until_the_cache_is_woken(pair, route):
    for worker in pair:
        worker.routes |= dict.fromkeys(("/release_memory_occupation", "/resume_memory_occupation"), OK)
    router = route(pair[:1])
    router.post("/release_memory_occupation", {})
    router.post("/resume_memory_occupation", {"tags": ["weights"]})
    router.post("/add_worker", params={"url": pair[1].url})
    router.wait_for("ready", "ready")
    assert pair[1].paths() == ["/release_memory_occupation"]
