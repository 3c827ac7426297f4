"""A trainer's `WeightSender` updates real servers."""

import pytest
from support.server import serving

from megaroll import MegarollError, rl

ROUTE = "/update_weights_from_sender"
ALLOWING = ("--enable-control", "--trainer-host", "127.0.0.1")


def tokens(server):
    body = {"input_ids": [7, 8, 9], "sampling_params": {"temperature": 0, "max_new_tokens": 6}, "return_logprob": True}
    answer = server.send("/generate", body)
    return answer.status_code if not answer.ok else answer.json()["meta_info"]["output_token_logprobs"]


@pytest.mark.heavy
def test_a_sender_updates_the_servers_that_allow_it(tiny):
    old, new = tiny(), tiny(seed=1)
    model = rl.training_model(new)
    key = {"headers": {"Authorization": "Bearer secret"}}
    with (
        serving(old, *ALLOWING, "--update-in-place", "--tp", 2) as sharded,
        serving(old, *ALLOWING, "--api-key", "secret") as keyed,
        serving(new, "--enable-control") as closed,
    ):
        before, expected = tokens(sharded), tokens(closed)
        with rl.WeightSender(model, "127.0.0.1:0", servers=[sharded.url, keyed.url], api_key="secret") as sender:
            sender.send(version=7)
            assert tokens(sharded) == expected != before
            assert keyed.get("/get_weight_version", **key)["weight_version"] == "7"
            assert "offers no update" in sharded.send(ROUTE, {"address": sender.address}).text
        # A sender that is started again at that address, with a server that may not dial it.
        with (
            rl.WeightSender(rl.training_model(old), sender.address, servers=[closed.url, sharded.url]) as sender,
            pytest.raises(MegarollError, match=r"HTTP 403.*--trainer-host.*took the update: 1"),
        ):
            sender.send()
        assert tokens(sharded) == before and tokens(closed) == expected
        assert sharded.get("/get_weight_version")["weight_version"] == "8"
        for address, cause in ((sender.address, "Nothing answers"), ("127.0.0.1", "HOST:PORT")):
            answer = sharded.send(ROUTE, {"address": address})
            assert answer.status_code == 400 and cause in answer.text
        assert tokens(sharded) == before
