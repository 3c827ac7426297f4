"""What slime and miles send to an SGLang server, and how they read its answers."""

import base64
import socket
from datetime import timedelta

import numpy as np
import torch.distributed as dist
from safetensors.torch import load_file
from support.command import TIMEOUT
from support.traffic import later

from megaroll.models.parallel.heartbeat import disconnect

KEPT_SETS = {"custom_params": {"return_top_p_token_ids": True}}


def unpacked(text):
    return np.frombuffer(base64.b64decode(text), np.int32)


def kept_sets_of(reply):
    ids, offsets = (unpacked(reply["meta_info"][f"top_p_token_{name}"]) for name in ("ids", "offsets"))
    assert (offsets[0], offsets[-1]) == (0, len(ids))
    return [each.tolist() for each in np.split(ids, offsets[1:-1])] if len(offsets) > 1 else []


def scores_of(reply):
    rows = reply["meta_info"]["output_token_logprobs"]
    return [row[1] for row in rows], [row[0] for row in rows]


def buckets_of(folder, count):
    tensors = list(load_file(folder / "model.safetensors").items())
    return [tensors[first::count] for first in range(count)]


class Broadcaster:
    """Rank 0 of a group of torch's own making, whose other ranks are those of the servers."""

    def __init__(self, servers, name="slime-pp_0"):
        self._servers = servers
        self._name = name
        counts = [server.get("/server_info")["num_gpus"] for server in servers]
        size = 1 + sum(counts)
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        group = {"master_address": "127.0.0.1", "master_port": port, "world_size": size, "backend": "gloo"}
        bodies = [group | {"group_name": name, "rank_offset": 1 + sum(counts[:at])} for at in range(len(servers))]
        joins = [later(s.post, "/init_weights_update_group", body) for s, body in zip(servers, bodies, strict=True)]
        limit = timedelta(seconds=TIMEOUT)
        store = dist.TCPStore("127.0.0.1", port, size, True, limit, master_listen_fd=listener.detach(), use_libuv=False)
        for prefix in (name, f"{name}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = limit
        self._group = dist.ProcessGroupGloo(store, 0, size, options)
        for join in joins:
            join.result()

    def announce(self, bucket, **fields):
        body = {
            "names": [name for name, _ in bucket],
            "dtypes": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
            "shapes": [list(tensor.shape) for _, tensor in bucket],
            "group_name": self._name,
            "flush_cache": False,
        }
        return [later(server.send, "/update_weights_from_distributed", body | fields) for server in self._servers]

    def send(self, bucket, **fields):
        """Returns the servers' responses."""
        answers = self.announce(bucket, **fields)
        for _, tensor in bucket:
            self._group.broadcast(tensor, 0).wait()
        return [answer.result() for answer in answers]

    def send_all(self, buckets, **fields):
        for bucket in buckets:
            for response in self.send(bucket, **fields):
                assert response.status_code == 200, response.text

    def die(self):
        disconnect(self._group)

    def close(self):
        for server in self._servers:
            server.post("/destroy_weights_update_group", {"group_name": self._name})
        self.die()
