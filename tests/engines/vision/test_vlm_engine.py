"""The vision-language engine's calls, caches and failures."""

import asyncio
import base64
import io
import json

import numpy as np
import pytest
import torch
from megatron.core.inference.sampling_params import SamplingParams as CommonInferenceParams
from support import command
from support.results import bits
from support.tiny_vlm import IMAGE_TOKEN, Reference, chat, picture

import megaroll
from megaroll import SamplingParams, VLMEngine, VLMTextGenerationController, rl
from megaroll.base.caches import lru_by_bytes
from megaroll.base.errors import InvalidInputError
from megaroll.controllers.image_prompts import multimodal_prompts
from megaroll.engines.frontend.image_intake import ImageIntake
from megaroll.engines.frontend.window import NumberedPrompt
from megaroll.engines.step import multimodal
from megaroll.models.vision.model import VisionLanguageModel
from megaroll.ops import cpu, reference
from megaroll.ops.interface import AttentionMetadata, Softmax

A, B = picture(0), picture(1, 20, 60)
PROMPTS = ["<image>Why?", "Once upon a time", "Is <image> like <image>?", "<image>Why?", "<image>Why not?"]
IMAGES = [A, None, [B, A], B, A]
SEEDED = SamplingParams(seed=3, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tiny_vlm_folder):
    return tiny_vlm_folder("idefics3")


@pytest.fixture(scope="module")
def engine(folder):
    with megaroll.load(folder, kv_cache_tokens=4096) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine):
    """Each prompt alone, with no cache."""
    alone = sibling(engine, prefix_caching=False)
    found = [bits(alone.generate(prompt, images, SEEDED))[0] for prompt, images in zip(PROMPTS, IMAGES, strict=True)]
    assert all(error is None for *_, error, _ in found) and found[0] != found[3]
    return found


def sibling(engine, kind=VLMEngine, **options):
    return kind(engine.text_generation_controller, **{"kv_cache_tokens": 4096} | options)


def num_encoded(engine):
    return engine._driver.loop.runner.encoder_cache.num_encoded


@pytest.mark.parametrize(
    "options", [{}, {"max_batch_tokens": 3, "block_size": 1}, {"max_batch_tokens": 50, "kv_cache_tokens": 208}]
)
def test_batching_chunking_and_caches_change_no_bit(engine, expected, options):
    other = sibling(engine, **options)
    assert bits(other.generate(PROMPTS, IMAGES, SEEDED)) == bits(other.generate(PROMPTS, IMAGES, SEEDED)) == expected


def test_the_fused_tower_has_the_bits_of_megatrons_modules(engine, expected, monkeypatch):
    monkeypatch.setattr(VisionLanguageModel, "_has_matrices", False)
    assert bits(sibling(engine).generate(PROMPTS, IMAGES, SEEDED)) == expected


def test_attention_without_a_mask_matches_torch():
    queries, keys, values = torch.randn(3, 2 * 290, 2, 24, generator=torch.Generator().manual_seed(0))
    numbers = torch.arange(2 * 290, dtype=torch.int32)
    places, softmax = AttentionMetadata(numbers % 290, numbers // 290 * 19, numbers[:38]), Softmax(24**-0.5, length=290)
    tiled = (x.view(2, 290, 2, 24).transpose(1, 2) for x in (queries, keys, values))
    wanted = torch.nn.functional.scaled_dot_product_attention(*tiled).transpose(1, 2).flatten(0, 1)
    for kernels in (cpu, reference):
        cache = kernels.kv_cache(1, 2, 24, 38, 16, torch.float32)
        torch.testing.assert_close(kernels.attend(queries, keys, values, None, cache, 0, places, softmax), wanted)


def test_an_image_is_encoded_once_and_its_kv_reused(engine):
    other, count = (
        sibling(engine, block_size=4),
        len(engine.text_generation_controller.tokenize_prompt("<image>", A)[1]["pixel_values"]),
    )
    other.generate(["<image>Why?", "<image>How?", "But <image>"], A, SamplingParams(n=4, max_tokens=2))
    assert num_encoded(other) == count == 5
    again, unlike = other.generate(["<image>When?"] * 2, [np.asarray(A), picture(9)], SEEDED)
    assert num_encoded(other) == 2 * count
    assert unlike.num_cached_tokens <= unlike.prompt_tokens.index(IMAGE_TOKEN) < 60 < again.num_cached_tokens


def test_full_caches_drop_their_oldest(engine, expected, monkeypatch):
    monkeypatch.setattr(multimodal, "CACHE_BYTES", 1)
    tiny_cache = lru_by_bytes(1, lambda entry: entry.num_bytes)
    monkeypatch.setattr(engine.text_generation_controller.tiles, "_cache", tiny_cache)
    other = sibling(engine, max_batch_tokens=7)
    other.reset_prefix_cache()
    assert bits(other.generate(PROMPTS, IMAGES, SEEDED)) == expected
    assert (
        len(other._driver.loop.runner.encoder_cache._cache) <= 2
        and len(other.text_generation_controller.tiles._cache) == 1
    )


class LowerLevel(VLMEngine):
    """The shape of NeMo's engine."""

    def generate(self, prompts, images=None, common_inference_params=None):
        ids = []
        for prompt, image in zip(prompts, images, strict=True):
            tokens, image_dict = self.text_generation_controller.tokenize_prompt(prompt, image)
            ids.append(
                self.scheduler.add_request(
                    prompt=prompt,
                    prompt_tokens=tokens,
                    encoder_prompt=image_dict,
                    inference_parameters=common_inference_params,
                )
            )
        self.run_engine()
        return [self.scheduler.completed_request_pool[request_id] for request_id in ids]


def test_a_subclass_on_the_lower_level_gives_the_same_results(engine, expected, folder):
    processor = Reference(folder).processor
    controller = VLMTextGenerationController(engine.model, processor.tokenizer, processor.image_processor)
    lower = LowerLevel(controller, max_batch_size=2, random_seed=0, kv_cache_tokens=1024)
    results = lower.generate(PROMPTS, IMAGES, SEEDED)
    assert bits(results) == expected and results[2].encoder_prompt["num_tiles"].tolist() == [3, 5]
    theirs = CommonInferenceParams(top_k=1, num_tokens_to_generate=3)
    assert bits(lower.generate(PROMPTS, IMAGES, theirs)) == bits(engine.generate(PROMPTS, IMAGES, theirs))
    inputs = processor(text=PROMPTS[2], images=IMAGES[2], return_tensors="pt")
    assert bits(engine.generate(inputs.input_ids, [inputs], SEEDED)) == [expected[2]]


def test_an_edited_image_dict_is_used_as_edited(engine, expected):
    tokens, image_dict = engine.text_generation_controller.tokenize_prompt(PROMPTS[0], A)
    assert bits(engine.generate([tokens], [image_dict], SEEDED)) == [expected[0]]
    image_dict["pixel_values"].neg_()
    edited, original = bits(engine.generate([tokens] * 2, [image_dict, A], SEEDED))
    assert edited != original == expected[0] and edited[5] is None

    tokens, image_dict = engine.text_generation_controller.tokenize_prompt(PROMPTS[0], A)
    image_dict["num_tiles"] += 1
    assert "num_tiles is [6]" in engine.generate([tokens], [image_dict], SEEDED)[0].error


def test_every_form_of_image_and_chat_agrees(engine, tmp_path):
    A.save(path := tmp_path / "a.png")
    data = path.read_bytes()
    url = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(data).decode()}}
    plain, bare = [{"role": "user", "content": "Why?"}], chat("Why?", None)
    cases = [(plain, each) for each in (A, path, str(path), data, io.BytesIO(data), np.asarray(A), [A])]
    cases += [(bare, A), (chat("Why?", path), None), ([{"role": "user", "content": "<image>Why?"}], A)]
    cases += [([{"role": "user", "content": [url, "Why?"]}], None)]
    found = bits(engine.generate(*zip(*cases, strict=True), SEEDED))
    assert found == found[:1] * len(cases) and found[0][5] is None


def test_the_settings_of_qwen_vl_are_ignored_with_one_warning(engine, caplog):
    limited = chat("Why?", A)
    limited[0]["content"][0] |= {"min_pixels": 4, "max_pixels": 64}
    prompts, images = [chat("Why?", A), limited, limited, "<image>"], [None] * 3 + [{"image": A, "tiles": 1}]
    plain, *others, unknown = engine.generate(prompts, images, SEEDED)
    assert bits(others) == bits([plain] * 2) and plain.error is None
    assert caplog.text.count("ignores an image's max_pixels and min_pixels") == 1
    assert "'tiles'" in unknown.error


def test_a_bad_request_fails_alone(engine, expected, tmp_path):
    A.save(path := tmp_path / "a.jpg")
    cases = {
        "2 image placeholders for 1 image;": ("<image><image>", A),
        "1 image placeholder for 0 images": ("<image>", None),
        "0 image placeholders for 1 image": ("Why?", A),
        "1 image placeholder for 2 images": (chat("Why?", None), [A, B]),
        "20 image placeholders for 1 image": ([IMAGE_TOKEN, 5] * 20, A),
        "image 2 (gone.png): it cannot be read": ("<image><image>", [A, "gone.png"]),
        "damaged or cut short": ("<image>", path.read_bytes()[:-300]),
        "max_length is 1,024": ("<image>" * 60, [A] * 60),
        "tower takes tiles of [3, 16, 16]": ("<image>", {"pixel_values": torch.zeros(1, 3, 8, 8)}),
        "NaN": ("<image>", {"pixel_values": torch.full((1, 3, 16, 16), torch.nan)}),
        "type text, image or video": ([{"role": "user", "content": [{"type": "audio"}]}], None),
    }
    prompts, images = zip(*cases.values(), (PROMPTS[0], A), strict=True)
    *failed, good = engine.generate(prompts, images, SEEDED)
    for cause, result in zip(cases, failed, strict=True):
        assert result.finish_reason == "error" and cause in result.error
    assert bits([good]) == [expected[0]]


def test_mistaken_arguments_raise(engine, tiny):
    for params in (SEEDED, [SEEDED], CommonInferenceParams()):
        with pytest.raises(TypeError, match="sampling_params="):
            engine.generate(["Why?"], params)
    with pytest.raises(InvalidInputError, match="1 entries in images for 2 prompts"):
        engine.generate(["<image>", "<image>"], [A])
    with pytest.raises(InvalidInputError, match="no image processor"):
        megaroll.load(tiny(), processor_options={"do_resize": False})


def test_the_placeholder_is_never_drawn(engine):
    biased = SamplingParams(logit_bias={IMAGE_TOKEN: 100}, max_tokens=20)
    flat = SamplingParams(temperature=1000, n=100, max_tokens=40, ignore_eos=True, seed=0)
    results = engine.generate(["<image>", "Why?"], [A, None], [biased, flat])
    drawn = {token for result in results for token in result.generated_tokens}
    assert set(range(IMAGE_TOKEN + 4)) - drawn == {IMAGE_TOKEN}


def test_scoring_and_streaming_agree_with_generating(engine, expected):
    tokens = [each[0] for each in expected]
    scored = engine.score(PROMPTS, tokens, IMAGES)
    assert [result.generated_log_probs for result in scored] == [each[1] for each in expected]
    as_text, refused = engine.score([chat("Why?", A), "Why"], ["Because", "<image>"])
    assert as_text.generated_text.strip() == "Because" and "move the image" in refused.error
    chunks = list(engine.stream(PROMPTS, IMAGES, SEEDED))
    assert [token for chunk in chunks if chunk.prompt_index == 2 for token in chunk.tokens] == tokens[2]

    async def streamed():
        return [token async for chunk in engine.astream(PROMPTS[0], A, SEEDED) for token in chunk.tokens]

    assert asyncio.run(streamed()) == tokens[0]


@pytest.mark.parametrize("kind", ["idefics3", "clip"])
def test_new_weights_encode_images_anew(tiny_vlm_folder, kind):
    new = tiny_vlm_folder(kind, 1)
    with megaroll.load(new) as fresh:
        wanted = bits(fresh.generate(PROMPTS, IMAGES, SEEDED))
    with megaroll.load(tiny_vlm_folder(kind)) as engine:
        for source in (new, Reference(new).model, rl.training_model(new)):
            engine.update_weights(tiny_vlm_folder(kind))
            assert bits(engine.generate(PROMPTS, IMAGES, SEEDED)) != wanted
            engine.update_weights(source)
            assert bits(engine.generate(PROMPTS, IMAGES, SEEDED)) == wanted


def test_rollouts_over_several_turns_have_exact_log_probs(folder):
    model, params = rl.training_model(folder), SamplingParams(n=2, max_tokens=3, ignore_eos=True)
    with megaroll.attach(model, processor_options={"do_image_splitting": False}) as engine:
        again = {"environment": lambda sample: "And?" if len(sample.turns) < 2 else None}
        samples = rl.rollout(engine, [chat("Why?", A), chat("Why?", B)], sampling_params=params, **again).samples
    values = rl.log_probs(model, [s.prompt_tokens for s in samples], [s.tokens for s in samples], images=[A, A, B, B])
    for sample, value in zip(samples, values, strict=True):
        assert sample.error is None and sum(sample.mask) == 6
        assert (value * torch.tensor(sample.mask)).tolist() == sample.log_probs
    torch.cat(values).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_rollout_turn_that_is_refused_fails_its_sample_alone(engine):
    def environment(sample):
        """The first prompt's reply is a placeholder for which there is no image."""
        return [engine.text_generation_controller.tiles.token] if sample.prompt_index == 0 else None

    bad, good = rl.rollout(engine, ["Why?", "How?"], sampling_params=SEEDED, environment=environment).samples
    assert bad.finish_reason == "error" and "image" in bad.error
    assert good.finish_reason == "length"


def test_a_long_run_in_windows_draws_as_one_call(engine, monkeypatch):
    params = SamplingParams(max_tokens=3)
    whole = sibling(engine, random_seed=1).generate(PROMPTS * 3, IMAGES * 3, params)
    monkeypatch.setattr(ImageIntake, "window", 2)
    prompts = [NumberedPrompt(*each, params) for each in enumerate(multimodal_prompts(PROMPTS * 3, IMAGES * 3))]
    run = sibling(engine, random_seed=1, max_batch_size=1)._core.generate_as_finished(prompts)
    found = [result for (result,) in run]
    assert bits(sorted(found, key=lambda result: result.prompt_index)) == bits(whole)


@pytest.mark.parametrize("command_line", [["generate", "-p", "a"], ["eval", "--answers", "rows.jsonl"]])
def test_a_run_does_not_resume_without_its_processor_options(folder, tmp_path, capfd, monkeypatch, command_line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": 1}')
    shared = [*command_line, folder, "--max-tokens", 1, "--output", "out"]
    assert command.run_here(capfd, *shared, "--processor-option", "do_image_splitting=false").returncode == 0
    resume = ["--resume"] if command_line[0] == "generate" else []
    command.assert_one_line(command.run_here(capfd, *shared, *resume), "processor_option")


def test_the_command_line(engine, folder, tiny, tmp_path, capfd):
    (tmp_path / "pictures").mkdir()
    for name, image in {"a": A, "b": B}.items():
        image.save(tmp_path / "pictures" / f"{name}.png")
    greedy, short = SamplingParams.greedy(max_tokens=4), ["--chat", "--max-tokens", 4, "--temperature", 0]
    one, both = engine.generate([chat("Why?", A), chat("Why?", A, B)], None, greedy)
    flags = ["--image", tmp_path / "pictures" / "a.png", "--prompt", "Why?"]
    (row,) = command.parse_rows(command.run_here(capfd, "generate", folder, *short, *flags).stdout)
    assert row["tokens"] == one.generated_tokens
    command.assert_one_line(command.run_here(capfd, "generate", tiny(), *flags), "text model")
    command.assert_one_line(command.run_here(capfd, "generate", folder, "--image", "no.png", "-p", "x"), "no.png")

    rows = [
        {"prompt": "Why?", "Images": ["pictures/a.png", "pictures\\b.png"]},
        {"messages": chat("Why?", "pictures/a.png")},
    ]
    rows.append({"prompt": "Why?", "image": "gone.png"})
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = command.parse_rows(command.run_here(capfd, "generate", folder, *short, "--input", path).stdout)
    found.sort(key=lambda row: row["index"])
    assert [row["tokens"] for row in found[:2]] == [both.generated_tokens, one.generated_tokens]
    assert "gone.png" in found[2]["error"] and [row["input"] for row in found] == rows

    rows = [{"image": f"pictures/{name}.png", "question": "Why?", "answer": one.generated_text} for name in "ab"]
    path.write_text("\n".join(map(json.dumps, rows)))
    result = command.run_here(capfd, "eval", folder, *short, "--answers", path, "--output", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    figure, *_ = command.parse_rows((tmp_path / "out" / "results.jsonl").read_text())
    assert (figure["metric"], figure["value"]) == ("exact_match", 0.5)
