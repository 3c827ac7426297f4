"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 against transformers, on tiny random models and images of odd sizes."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import command, forked, qwen_vl_ranks
from support.results import bits
from support.tiny_qwen_vl import END_TOKEN, IMAGE_TOKEN, MODELS, START_TOKEN, VIDEO_TOKEN, Reference
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import MegarollError, SamplingParams
from megaroll.base.errors import LayoutError
from megaroll.base.options import Layout
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.shapes import check_layout

heavy = pytest.mark.heavy
KINDS = [kind if kind in ("qwen2_5_vl", "qwen3_vl") else pytest.param(kind, marks=heavy) for kind in MODELS]
PARAMS = SamplingParams(seed=0, max_tokens=5, ignore_eos=True)
# One is enlarged, one shrunk, and one has windows that its edges cut.
IMAGES = [picture(0, 57, 35), picture(1, 3, 5), picture(2, 41, 230)]


def assert_matches(engine, reference, messages, **options):
    (result,) = engine.generate(messages, None, PARAMS)
    prompt, pixels = reference.inputs(messages, **options)
    assert result.prompt_tokens == prompt, result.error
    expected = reference.log_probs(prompt, result.generated_tokens, pixels).tolist()
    # transformers computes the delta net in chunks, which rounds otherwise.
    tolerance = 5e-4 if "qwen3_5" in reference.model.config.model_type else 1e-4
    assert result.generated_log_probs == pytest.approx(expected, abs=tolerance)
    return result, pixels


@pytest.mark.parametrize("kind", KINDS)
def test_a_tiny_model_matches_transformers(qwen, kind):
    reference = Reference(qwen(kind))
    with megaroll.load(qwen(kind)) as engine:
        for images in ([], IMAGES[:1], IMAGES):
            result, pixels = assert_matches(engine, reference, chat("Why is the sky blue?", *images))
        ours = engine.text_generation_controller.tokenize_prompt(chat("Why?", *IMAGES))[1]
        assert ours.keys() == pixels.keys() and all(torch.equal(ours[name], pixels[name]) for name in ours)
        # What transformers' processor returns, and the expanded ids with the images, are the same request.
        again = engine.generate([result.prompt_tokens] * 2, [pixels, IMAGES], PARAMS)
        assert bits(again) == bits([result] * 2)
    assert not describe(qwen(kind))["unknown_settings"]


@pytest.mark.parametrize("kind", KINDS)
def test_batches_chunks_and_caches_change_no_bit(qwen, kind):
    chats = [chat("Why?", *IMAGES), chat("Why not?", IMAGES[0]), chat("No image."), chat("Why?", IMAGES[2], IMAGES[0])]
    params = SamplingParams(seed=1, max_tokens=6, n=3, ignore_eos=True)
    with megaroll.load(qwen(kind), prefix_caching=False) as engine:
        alone = [result for each in chats for result in engine.generate(each, None, params)]
        small = {"max_batch_tokens": 11, "block_size": 4, "kv_cache_tokens": 192}
        cut = megaroll.VLMEngine(engine.text_generation_controller, **small)
        assert bits(cut.generate(chats, None, params)) == bits(alone)
        assert cut._driver.loop.runner.encoder_cache.num_encoded == len(IMAGES)

        cut.reset_prefix_cache()
        others = [chat("Why not?", IMAGES[0]), chat("Why not?", IMAGES[0].copy()), chat("Why not?", picture(9, 57, 35))]
        first, same, other = (cut.generate(each, None, params)[0] for each in others)
        assert bits([same]) == bits([first]) != bits([other]) and same.num_cached_tokens > 28 > other.num_cached_tokens


def test_the_limits_on_pixels_are_honoured(qwen):
    reference, image = Reference(qwen("qwen3_vl")), picture(0, 57, 35)
    counts = []
    for low, high in ((128, 640), (5000, 9000)):
        limits = {"min_pixels": low, "max_pixels": high}
        with megaroll.load(qwen("qwen3_vl"), processor_options=limits) as engine:
            result, _ = assert_matches(
                engine, reference, chat("Why?", image), size={"shortest_edge": low, "longest_edge": high}
            )
        with megaroll.load(qwen("qwen3_vl")) as engine:
            own = chat("Why?", image)
            own[0]["content"][0] |= limits
            empty = chat("Why?", None)
            empty[0]["content"][0] |= limits
            assert bits(engine.generate([own, empty], [None, image], PARAMS)) == bits([result] * 2)
        counts.append(result.prompt_tokens.count(IMAGE_TOKEN))
    assert counts == [8, 84]


def test_each_form_of_prompt_and_each_bad_one(qwen):
    image, marks = picture(0, 16, 8), [START_TOKEN, IMAGE_TOKEN, END_TOKEN]
    bad = {
        "1 image placeholder for 2 images": ("<image>", [image, image]),
        "2 image placeholders for 1 image": ("<image><image>", [image]),
        "1 image placeholder for 0 images": (marks, None),
        "3 image placeholders for 1 image": ([IMAGE_TOKEN] * 3, [image]),
        "1 video and 0 image placeholders": ([VIDEO_TOKEN], [image]),
        "Cannot use image 1: it is not an image": ("<image>", [b"noise"]),
        "at most 200 times": ("<image>", [picture(0, 1, 300)]),
        "but max_length leaves 200": ("<image>", [{"image": image, "min_pixels": 10**9, "max_pixels": 10**9}]),
        "'resized_height'": ("<image>", [{"image": image, "resized_height": 64}]),
        "does not fit image_grid_thw": (marks, {"pixel_values": torch.zeros(8, 96), "image_grid_thw": [[1, 2, 2]]}),
        "must both be tensors": (marks, {"pixel_values": torch.zeros(8, 96)}),
    }
    with megaroll.load(qwen("qwen3_vl"), max_length=200) as engine:
        good = ["<image>Why?", "<|vision_start|><|image_pad|><|vision_end|>Why?"]
        good.append(marks + engine.text_generation_controller.tokenizer.encode("Why?"))
        prompts, images = zip(*bad.values(), strict=True)
        results = engine.generate([*prompts, *good], [*images, *[image] * 3], PARAMS)
        for cause, result in zip(bad, results, strict=False):
            assert cause in result.error
        assert bits(results[-3:]) == bits(engine.generate(good[0], image, PARAMS)) * 3 and results[-1].error is None
        # For this model `<image>` is no token, so in a prompt without images it is text.
        (plain,) = engine.generate(chat("What is SVG's <image>?"), None, PARAMS)
        assert plain.error is None and IMAGE_TOKEN not in plain.prompt_tokens
        biased = SamplingParams(logit_bias={IMAGE_TOKEN: 99, VIDEO_TOKEN: 99}, max_tokens=3)
        assert not {IMAGE_TOKEN, VIDEO_TOKEN} & {*engine.generate("Why?", None, biased)[0].generated_tokens}


@heavy
@pytest.mark.parametrize("kind", MODELS)
def test_converting_and_updating_keep_the_results(qwen, tmp_path, kind):
    question = chat("Why?", IMAGES[0])
    run = convert(qwen(kind), tmp_path / "run", to="megatron")
    reference = Reference(convert(run, tmp_path / "back", to="hf"))
    with megaroll.load(run) as converted, megaroll.load(qwen(kind, 1)) as updated:
        result, _ = assert_matches(converted, reference, question)
        assert bits(updated.generate(question, None, PARAMS)) != bits([result])
        updated.update_weights(Reference(qwen(kind)).model)
        assert bits(updated.generate(question, None, PARAMS)) == bits([result])


@heavy
def test_the_command_line_generates_and_evaluates(qwen, tmp_path, capfd):
    folder, short = qwen("qwen3_5"), ["--chat", "--max-tokens", 4, "--temperature", 0]
    with megaroll.load(folder, processor_options={"max_pixels": 640}) as engine:
        (expected,) = engine.generate(chat("Why?", IMAGES[0]), None, SamplingParams.greedy(max_tokens=4))
    short += ["--processor-option", "max_pixels=640"]
    for index, image in enumerate(IMAGES[:2]):
        image.save(tmp_path / f"{index}.png")
    done = command.run_here(capfd, "generate", folder, *short, "--image", tmp_path / "0.png", "--prompt", "Why?")
    assert command.parse_rows(done.stdout)[0]["tokens"] == expected.generated_tokens
    rows = [{"image": f"{index}.png", "question": "Why?", "answer": expected.generated_text} for index in (0, 1)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = command.run_here(capfd, "eval", folder, *short, "--answers", path, "--output", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert command.parse_rows((tmp_path / "out" / "results.jsonl").read_text())[0]["value"] == 0.5


@heavy
def test_the_files_as_they_are_published(qwen, tmp_path):
    """Qwen2.5-VL's config is flat and has older names, and Qwen3-VL's experts have their inputs first."""
    flat = shutil.copytree(qwen("qwen2_5_vl"), tmp_path / "flat")
    config = json.loads((flat / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    config = (
        text | config | {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    )
    config["vision_config"] |= {"in_chans": 3, "spatial_patch_size": 4, "model_type": "qwen2_5_vl"}
    del config["vision_config"]["rope_parameters"], config["layer_types"]
    (flat / "config.json").write_text(json.dumps(config | {"vision_token_id": 5}))
    settings = json.loads((flat / "preprocessor_config.json").read_text())
    settings |= dict(
        zip(("max_pixels", "min_pixels"), sorted(settings.pop("size").values(), reverse=True), strict=True)
    )
    (flat / "preprocessor_config.json").write_text(json.dumps(settings))

    turned = shutil.copytree(qwen("qwen3_vl_moe"), tmp_path / "turned")
    tensors = load_file(turned / "model.safetensors")
    tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    save_file(tensors, turned / "model.safetensors")
    for folder, kind in ((flat, "qwen2_5_vl"), (turned, "qwen3_vl_moe")):
        assert not describe(folder)["unknown_settings"]
        with megaroll.load(folder) as engine:
            assert_matches(engine, Reference(qwen(kind)), chat("Why?", *IMAGES))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config_overrides": {"vision_config": {"deepstack_visual_indexes": [1, 0]}}}, "ascending"),
        ({"config_overrides": {"rope_scaling": {"rope_type": "default", "mrope_section": [4, 4]}}}, "among 3 axes"),
        ({"processor_options": {"patch_size": 8}}, "the tower's is 4"),
        ({"processor_options": {"max_pixel": 8}}, "did you mean 'max_pixels'"),
        ({"processor_options": {"video_processor": {"fps": 0}}}, "fps"),
    ],
)
def test_a_bad_setting_is_named(qwen, options, cause):
    with pytest.raises(MegarollError, match=cause):
        megaroll.load(qwen("qwen3_vl"), **options)


def test_deepstack_features_must_stay_on_the_first_stage(qwen):
    with pytest.raises(LayoutError, match="has 1 layers, but deepstack features enter the first 2"):
        check_layout(open_checkpoint(qwen("qwen3_vl")).architecture, Layout(pipeline_parallel=4))


@heavy
def test_every_layout_gives_the_bits_of_one_rank(qwen, tmp_path):
    layouts = {
        "qwen2_5_vl": {"tensor_parallel": 2, "pipeline_parallel": 2},
        "qwen3_vl": {"tensor_parallel": 4},
        "qwen3_vl_moe": {"pipeline_parallel": 2, "expert_parallel": 2},
        "qwen3_5_moe": {"tensor_parallel": 2, "pipeline_parallel": 2},
    }
    found = forked.run(tmp_path, {kind: (4, qwen_vl_ranks.run, qwen(kind), layout) for kind, layout in layouts.items()})
    for kind, ranks in found.items():
        results, values, norm = qwen_vl_ranks.run(qwen(kind), {})
        assert values == [each[1] for each in results]
        assert all(theirs[:2] == (results, values) and theirs[2] == pytest.approx(norm, rel=1e-4) for theirs in ranks)
