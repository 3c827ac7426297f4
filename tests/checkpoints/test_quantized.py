"""Weights in FP8 blocks and in MXFP4, beside transformers' own expansion."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoint_runs import greedy
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megaroll import MegarollError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.huggingface import quantized
from megaroll.checkpoints.lazy import in_memory
from megaroll.checkpoints.source import open_checkpoint

BLOCK = [16, 24]
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def in_fp8(shape, generator):
    """Values, scales and the weight. transformers expands only whole blocks, so the edges are cut afterwards."""
    counts = [-(-size // side) for size, side in zip(shape, BLOCK, strict=True)]
    whole = [count * side for count, side in zip(counts, BLOCK, strict=True)]
    values = (100 * torch.randn(whole, generator=generator)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (1 + torch.rand(counts, generator=generator)) / 1000
    weight = Fp8Dequantize(None)._dequantize_one(values, scales, torch.bfloat16)
    return values[: shape[0], : shape[1]].contiguous(), scales, weight[: shape[0], : shape[1]].contiguous()


def in_mxfp4(shape, generator):
    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8, generator=generator)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales)


def saved(source, folder, tensors, **changes):
    shutil.copytree(source, folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fp8_twins(source):
    """A model's tensors with its projections in FP8, and as they expand."""
    plain = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    stored, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if "_proj" in name]:
        stored[name], stored[f"{name}_scale_inv"], plain[name] = in_fp8(plain[name].shape, generator)
    return stored, plain


def test_any_box_is_that_of_the_expanded_tensor():
    generator, rng = torch.Generator().manual_seed(0), random.Random(0)
    *fp8, weight = in_fp8((37, 50), generator)
    *mxfp4, experts = in_mxfp4((3, 96, 5), generator)
    for names, parts, config, expected in (
        (("w", "w_scale_inv"), fp8, FP8, weight),
        (("w_blocks", "w_scales"), mxfp4, MXFP4, experts),
    ):
        tensors = dict(zip(names, map(in_memory, parts), strict=True))
        (tensor,) = quantized.expanded(tensors, {"quantization_config": config}, None).values()
        assert torch.equal(tensor.read(), expected)
        for _ in range(40):
            box = [slice(*sorted(rng.sample(range(size + 1), 2))) for size in expected.shape]
            out = torch.empty(expected[tuple(box)].shape)  # a wider buffer gets the same values
            tensor.fill(out, tuple(cut.start for cut in box))
            assert torch.equal(out, expected[tuple(box)].float())


def test_a_model_in_fp8_runs_and_converts_as_the_expanded_one(tiny, tmp_path):
    source = tiny("deepseek_v3")
    stored, plain = fp8_twins(source)
    folder = saved(source, tmp_path / "fp8", stored, quantization_config=FP8)
    assert greedy(folder, kv_cache_tokens=512) == greedy(saved(source, tmp_path / "plain", plain), kv_cache_tokens=512)
    copy = convert(folder, tmp_path / "copy", to="hf")
    torch.testing.assert_close(load_file(copy / "model.safetensors"), plain, atol=0, rtol=0)
    assert "quantization_config" not in json.loads((copy / "config.json").read_text())

    name = "model.layers.0.self_attn.kv_b_proj.weight"
    exact = open_checkpoint(folder, config_overrides={"dtype": "float32"})
    corner = exact.read("decoder.layers.0.self_attention.linear_kv_up_proj.weight")[:16]
    assert torch.equal(corner, stored[name][:16].float() * stored[f"{name}_scale_inv"][0, 0])


def test_gpt_oss_in_mxfp4_runs_as_the_expanded_one(tiny, tmp_path):
    source, generator = tiny("gpt_oss"), torch.Generator().manual_seed(0)
    plain = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        stored[f"{name}_blocks"], stored[f"{name}_scales"], plain[name] = in_mxfp4(stored.pop(name).shape, generator)
    assert len(stored) == len(plain) + 4
    folder = saved(source, tmp_path / "mxfp4", stored, quantization_config=MXFP4)
    assert greedy(folder, kv_cache_tokens=512) == greedy(saved(source, tmp_path / "plain", plain), kv_cache_tokens=512)


@pytest.mark.parametrize(
    ("config", "lost", "cause"),
    [
        (FP8 | {"weight_block_size": [128, 128]}, None, "does not fit weight_block_size"),
        (FP8 | {"weight_block_size": None}, None, "weight_block_size=None"),
        (FP8, "model.layers.1.self_attn.o_proj.weight_scale_inv", "o_proj.weight .* is stored as torch.float8"),
        (None, None, "is stored as torch.float8"),
        ({"quant_method": "compressed-tensors"}, None, "compressed-tensors"),
    ],
)
def test_what_cannot_be_expanded_is_refused(tiny, tmp_path, config, lost, cause):
    stored, _ = fp8_twins(tiny())
    stored.pop(lost, None)
    with pytest.raises(MegarollError, match=cause):
        open_checkpoint(saved(tiny(), tmp_path / "model", stored, quantization_config=config))
