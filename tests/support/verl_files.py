"""A checkpoint engine that delivers whole tensors as verl's own do, through one buffer. It reads them from files."""

import torch
from safetensors.torch import load_file
from verl.checkpoint_engine import CheckpointEngineRegistry


@CheckpointEngineRegistry.register("files")
class Files:
    def __init__(self, bucket_size, folder):
        self.folder = folder

    async def receive_weights(self, global_steps):
        buffer = torch.empty(1 << 20)
        for name, tensor in load_file(f"{self.folder}/{global_steps}/model.safetensors").items():
            yield name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor)
