import asyncio
import resource
import socket

import pytest
from support.caps import capped, rlimit
from support.limits import limit

from megaroll.router import control
from megaroll.router.app import Router
from megaroll.router.fleet import Fleet
from megaroll.router.metrics import Metrics
from megaroll.router.options import RouterOptions
from megaroll.router.prompts import read_prompt
from megaroll.router.relay import Relay
from megaroll.web.bodies import HttpError
from megaroll.web.listening import bind


def test_the_most_workers():
    def router(count):  # it is never started, so nothing is contacted
        urls = [f"http://worker-{number}.invalid" for number in range(count)]
        guards = {"api_key": None, "max_body_bytes": 1, "enable_control": False}
        return Router(urls, RouterOptions(), tokenizer=None, worker_api_key=None, **guards)

    with limit("Workers of a router") as most:
        router(most)
        with pytest.raises(ValueError, match=f"at most {most:,} workers"):
            router(most + 1)


def test_the_most_open_requests():
    async def overfill(most):
        fleet, never = Fleet(RouterOptions(), None), asyncio.Event()
        relay, scope = Relay(RouterOptions(), fleet, Metrics(fleet), None), {"type": "http", "path": "/api"}
        scope |= {"method": "PUT", "query_string": b""}
        uploading = [asyncio.create_task(relay(scope, never.wait, None)) for _ in range(most)]
        await asyncio.sleep(0)
        with pytest.raises(HttpError, match="--max-requests") as refusal:
            await relay(scope, None, None)
        assert refusal.value.status == 429 and not any(task.done() for task in uploading)

    with limit("In-flight requests of a router, by default") as most:
        asyncio.run(overfill(most))


def test_a_control_call_is_given_up(pair, route, monkeypatch):
    with limit("Seconds of a control call through a router") as most:
        assert most == control._CALL_SECONDS
    monkeypatch.setattr(control, "_CALL_SECONDS", 0.1)
    pair[0].routes["/flush_cache"] = lambda exchange: exchange.wait_for_close()
    answer = route(pair[:1]).post("/flush_cache")
    assert answer.status_code == 502 and "stopped answering" in answer.text


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_the_kernel_is_told_to_drop_a_client_that_stalls():
    with limit("Seconds for which a client reads none of its response") as most, bind("127.0.0.1", 0) as bound:
        bound.listen()
        with socket.create_connection(bound.getsockname()), bound.accept()[0] as accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 1000 * most


def test_a_listener_may_hold_more_sockets_than_a_shell_allows():
    with rlimit(resource.RLIMIT_NOFILE, 1000), bind("127.0.0.1", 0):
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1000


def test_a_chat_of_very_many_parts_is_read_in_little_memory():
    with capped(megabytes=64):
        assert read_prompt({"messages": [{"role": "user", "content": [0] * 4000}] * 4000}).characters
