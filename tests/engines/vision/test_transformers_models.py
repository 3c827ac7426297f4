"""Idefics3 and LLaVA against transformers: tiny random models, and SmolVLM's real weights."""

import pytest
from PIL import Image, ImageDraw
from support.results import bits
from support.tiny_vlm import Reference, chat, picture

import megaroll
from megaroll import SamplingParams
from megaroll.base.errors import LayoutError, MegarollError
from megaroll.base.options import Layout
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.shapes import check_layout

KINDS = ["idefics3", "clip", "siglip"]


def assert_matches(engine, reference, text, images, count, tolerance, **options):
    (result,) = engine.generate(chat(text, *images), sampling_params=SamplingParams.greedy(max_tokens=count))
    prompt, tokens, log_probs = reference.greedy(text, images, count, **options)
    assert (result.prompt_tokens, result.generated_tokens) == (prompt, tokens), result.error
    assert result.generated_log_probs == pytest.approx(log_probs, abs=tolerance)
    return max(abs(ours - theirs) for ours, theirs in zip(result.generated_log_probs, log_probs, strict=True)), result


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_matches_transformers(tiny_vlm_folder, kind):
    reference = Reference(tiny_vlm_folder(kind))
    with megaroll.load(tiny_vlm_folder(kind)) as engine:
        for images in ([], [picture(0)], [picture(1, 9, 50), picture(2, 3, 3)]):
            assert_matches(engine, reference, "Why is the sky blue?", images, 6, 1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_converting_there_and_back_keeps_the_results(tiny_vlm_folder, tmp_path, kind):
    source, question, params = tiny_vlm_folder(kind), chat("Why?", picture(0)), SamplingParams(seed=0, max_tokens=4)
    run = convert(source, tmp_path / "run", to="megatron")
    back = convert(run, tmp_path / "back", to="hf")
    with megaroll.load(source) as original, megaroll.load(run) as converted:
        assert bits(converted.generate(question, None, params)) == bits(original.generate(question, None, params))
        assert_matches(original, Reference(back), "Why?", [picture(0)], 4, 1e-4)


def test_inspect_and_layouts_count_the_tower(tiny_vlm_folder):
    folder = tiny_vlm_folder("idefics3")
    facts = describe(folder)
    assert facts["parameters"] == sum(parameter.numel() for parameter in Reference(folder).model.parameters())
    assert facts["architecture"]["vision"]["shuffle"] == 2 and facts["layouts"]["tensor_parallel"] == [1, 2, 4]
    three_heads = open_checkpoint(folder, config_overrides={"vision_config": {"num_attention_heads": 3}})
    with pytest.raises(LayoutError, match="vision tower's 3 attention heads"):
        check_layout(three_heads.architecture, Layout(tensor_parallel=2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config_overrides": {"vision_feature_layer": [-2, -1]}}, "features must come from one layer"),
        ({"config_overrides": {"vision_config": {"model_type": "pixtral"}}}, "'pixtral' is not supported"),
        ({"config_overrides": {"vision_config": {"image_size": 32}}}, "wrong shape"),
        ({"processor_options": {"do_resise": False}}, "did you mean 'do_resize'"),
    ],
)
def test_a_bad_setting_is_named(tiny_vlm_folder, options, cause):
    with pytest.raises(MegarollError, match=cause):
        megaroll.load(tiny_vlm_folder("clip"), **options)


def drawing(shape, color):
    image = Image.new("RGB", (640, 480), "white")
    getattr(ImageDraw.Draw(image), shape)((170, 90, 470, 390), fill=color)
    return image


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "count"),
    [({"do_image_splitting": False}, 1), ({"do_image_splitting": False}, 2), ({"size": {"longest_edge": 1024}}, 1)],
    ids=["one image", "two images", "tiled"],
)
def test_smolvlm_matches_transformers(options, count):
    name, images = "HuggingFaceTB/SmolVLM-256M-Instruct", [drawing("ellipse", "red"), drawing("rectangle", "blue")]
    with megaroll.load(name, device="cpu", processor_options=options) as engine:
        error, result = assert_matches(
            engine, Reference(name), "Describe what you see.", images[:count], 24, 1e-3, **options
        )
    print(f"{len(result.prompt_tokens)} prompt tokens, largest difference {error:.1e}: {result.generated_text!r}")
