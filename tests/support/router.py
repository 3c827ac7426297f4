"""Runs the router in a thread of this process."""

import threading
import time
from contextlib import contextmanager

import requests
from prometheus_client.parser import text_string_to_metric_families
from support.command import TIMEOUT

from megaroll import web
from megaroll.router.app import Router
from megaroll.router.options import RouterOptions
from megaroll.web.listening import Listener, bind

GUARDS = {"api_key": None, "max_body_bytes": web.MAX_BODY_BYTES, "enable_control": True}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Client:
    def __init__(self, url):
        self.url = url

    def call(self, method, path, **arguments):
        with requests.Session() as session:
            session.trust_env = False
            return session.request(method, self.url + path, timeout=TIMEOUT, **arguments)

    def get(self, path, **arguments):
        return self.call("GET", path, **arguments)

    def post(self, path, fields=None, **arguments):
        return self.call("POST", path, json=fields, **arguments)

    def worker_for(self, **fields):
        answer = self.post("/v1/chat/completions" if "messages" in fields else "/v1/completions", fields)
        assert answer.status_code == 200, answer.text
        return answer.headers["x-megaroll-worker"]

    def workers(self, field):
        return [worker[field] for worker in self.get("/workers").json()["workers"]]

    def wait_for(self, *states):
        eventually(lambda: self.workers("state") == list(states))

    def samples(self):
        return [each for family in text_string_to_metric_families(self.get("/metrics").text) for each in family.samples]

    def metric(self, name, **labels):
        named = [sample for sample in self.samples() if sample.name == f"megaroll_router_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


@contextmanager
def routing(urls, *, tokenizer=None, worker_api_key=None, worker_hosts=(), **settings):
    guards = {name: settings.pop(name, default) for name, default in GUARDS.items()}
    options = RouterOptions(**{"health_interval": 0.05} | settings)
    router = Router(
        urls, options, tokenizer=tokenizer, worker_api_key=worker_api_key, worker_hosts=worker_hosts, **guards
    )
    with bind("127.0.0.1", 0) as bound:
        listener = Listener(router.app, bound, 0, lambda: router.stop_in(0))
        thread = threading.Thread(target=listener.run)
        thread.start()
        try:
            eventually(lambda: listener.started)
            yield Client(f"http://127.0.0.1:{bound.getsockname()[1]}")
        finally:
            listener.should_exit = True
            thread.join()
