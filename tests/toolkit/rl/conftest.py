import pytest
import torch
from support import stock_megatron, training

from megaroll import rl


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """For each of `training.MODELS`: a run folder, and in NAME.pt what the stock model gives for `training.batch()`."""
    folder = tmp_path_factory.mktemp("runs")
    with stock_megatron.on_cpu():
        for name, args in training.MODELS.items():
            model = stock_megatron.build(args)
            values, grads = training.stock_gradients(model)
            _, plain_grads = training.stock_gradients(model, temperature=1, vocab_size=None)
            expected = {"values": values, "grads": grads, "plain_grads": plain_grads}
            torch.save(expected | {"weights": stock_megatron.weights(model)}, folder / f"{name}.pt")
            rl.save_checkpoint(model, folder / name, 0, vocab_size=training.VOCAB_SIZE)
    return folder
