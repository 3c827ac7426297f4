"""The memory that a GPU's KV cache leaves for a vision tower, against what its pass takes on meta tensors."""

from dataclasses import replace

import pytest
import torch
from support.ledger import Ledger
from support.tiny_qwen_vl import save_tiny_qwen_vl
from support.tiny_vlm import save_tiny_vlm

from megaroll import loading
from megaroll.base.options import EngineOptions, Layout
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.source import open_checkpoint
from megaroll.controllers.vlm import VLMTextGenerationController
from megaroll.engines import sizing
from megaroll.engines.step.multimodal import EmbeddingRun, EncoderCache, MultimodalInput
from megaroll.models import weights
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import tensor_shapes

pytest.importorskip("triton")
from support.triton_compiler import compiling_for

pytestmark = [pytest.mark.triton, pytest.mark.heavy]
META = torch.device("meta")
HEADS = {"num_attention_heads": 16, "num_query_groups": 16}
# The widths of published towers, and their other sizes.
TOWERS = {
    "qwen3_vl": ({"hidden_size": 1152, "ffn_hidden_size": 4304, "kv_channels": 72}, {"patch_size": 16}),
    "qwen2_5_vl": ({"hidden_size": 1280, "ffn_hidden_size": 3420, "kv_channels": 80}, {"patch_size": 14, "window": 4}),
    "clip": (
        {"hidden_size": 1024, "ffn_hidden_size": 4096, "kv_channels": 64},
        {"patch_size": 14, "image_height": 336, "image_width": 336},
    ),
}


def wide_model(kind, folder, dtype):
    checkpoint = open_checkpoint((save_tiny_vlm if kind == "clip" else save_tiny_qwen_vl)(kind, folder))
    widths, sizes = TOWERS[kind]
    vision = checkpoint.architecture.vision
    vision = replace(vision, tower=replace(vision.tower, **HEADS, **widths), **sizes)
    architecture = replace(checkpoint.architecture, vision=vision, hidden_size=4096, max_positions=1 << 18)
    vars(checkpoint)["architecture"] = architecture
    shapes = tensor_shapes(architecture)

    def read(name, rows, columns):
        whole = torch.empty(shapes[name], dtype=dtype, device=META)
        return whole[rows, columns] if whole.ndim == 2 else whole[rows]

    def load(model, *_):
        weights.load(model, read, dtype)

    return loading.build_model(checkpoint, Layout(), Ranks(beats=False), META, dtype, load)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", TOWERS)
def test_the_reserve_holds_the_largest_image(tmp_path, kind, dtype):
    model = wide_model(kind, tmp_path, dtype)
    vision = model.vision
    VLMTextGenerationController(model, None, image_processors.build(vision, None))
    if kind == "clip":
        sources = [torch.empty(3, 336, 336, device=META)] * (8192 // vision.tokens_per_tile + 1)
    else:  # the step ends with the first token of an image of the published `max_pixels`
        sources = [torch.empty(rows, 128, 4, vision.pixels_per_patch, device=META) for rows in (63, 128)]
    by_key = {bytes([index]): source for index, source in enumerate(sources)}
    step = MultimodalInput([EmbeddingRun(0, key, range(1)) for key in by_key], by_key)
    hidden = torch.empty(8192, 4096, dtype=dtype, device=META)
    with compiling_for(90, compile=False), torch.no_grad(), Ledger() as ledger:
        EncoderCache(model).merge_into(hidden, step)
    reserve = sum(sizing.vision_bytes(EngineOptions(), model))
    assert ledger.peak < reserve < 3 * ledger.peak
    assert sizing.step_bytes(EngineOptions(), model) > reserve
    if kind != "clip":
        assert sum(sizing.vision_bytes(EngineOptions(max_length=2048), model)) < reserve / 2
