"""Video for Qwen-VL. transformers' video processors need torchvision, so digests of their outputs stand in for them."""

import base64
import copy
import hashlib
import io

import av
import numpy as np
import pytest
import torch
import transformers
from support.limits import limit
from support.results import bits
from support.server import serving
from support.tiny_qwen_vl import PIXELS, VIDEO_TOKEN, Reference, lossless_file, tokenizer, video_file
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import SamplingParams
from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.source import open_checkpoint
from megaroll.controllers import videos

KINDS = ["qwen2_5_vl", "qwen3_vl"]
PARAMS = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)
FRAMES = [picture(seed, 37, 21) for seed in range(5)]


def question(video, **settings):
    parts = [{"type": "video", "video": video, **settings}, {"type": "image", "image": picture(7)}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What moves?"}]}]


def decoded(content):
    with av.open(io.BytesIO(content)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.fixture(scope="module", params=KINDS)
def loaded(request, qwen):
    with megaroll.load(qwen(request.param), max_batch_tokens=13, block_size=4) as engine:
        yield request.param, engine, Reference(qwen(request.param))


def test_the_model_matches_transformers(loaded):
    kind, engine, reference = loaded
    controller = engine.text_generation_controller
    # At 0.07 frames a second, Qwen2.5-VL's time axis outruns the video's tokens.
    for messages in (question(FRAMES), question(FRAMES[:4], fps=0.07), question(video_file(45))):
        (result,) = engine.generate(messages, None, PARAMS)
        prompt, pixels = controller.tokenize_prompt(messages)
        expected = reference.log_probs(prompt, result.generated_tokens, pixels).tolist()
        assert result.generated_log_probs == pytest.approx(expected, abs=1e-4), result.error
        assert bits(engine.generate([prompt], [dict(pixels)], PARAMS)) == bits([result])
    assert pixels["video_grid_thw"][0, 0] == {"qwen2_5_vl": 4, "qwen3_vl": 5}[kind]  # of 9 pictures in 4.5 seconds
    text = controller.detokenize(controller.tokenize_prompt(question(FRAMES))[0], skip_special_tokens=False)
    spelled = "user\n<0.2 seconds><|vision_start|>" if kind == "qwen3_vl" else "user\n<|vision_start|><|video_pad|>"
    assert spelled in text and ("<|vision_end|><1.2 seconds>" in text) == (kind == "qwen3_vl")


def test_a_still_video_has_the_pixels_of_its_image(loaded):
    controller, image = loaded[1].text_generation_controller, picture(0, 24, 16)
    still = controller.tokenize_prompt("<image>", {"video": [image] * 2})[1]["pixel_values_videos"]
    torch.testing.assert_close(still, loaded[2].images(image, return_tensors="pt").pixel_values)


OPTIONS = {
    "default": {},
    "capped": {"cap_pixels_per_frame": True, "max_video_tokens": 9},
    "counted": {"num_frames": 6},
    "enlarged": {"size": {"shortest_edge": 50_000, "longest_edge": 90_000}, "fps": 1},
    "bounded": {"fps": 5, "max_frames": 7},
}
# Of the tokens and pixels that transformers 5.27 gave with torchvision 0.28.
DIGESTS = {
    "qwen2_5_vl": ["ce1f776eee3e", "7eb89d509276", "8fafa18d979e", "b76ddcdb58fd", "75047afa6df4"],
    "qwen3_vl": ["66432e1ddc4d", "df4582612ee9", "26a3a972aac0", "6138f4a96f5b", "bd516d9bb176"],
}
NOISE = np.stack([picture(seed, 70, 38) for seed in range(47)])


def digest(inputs):
    found = hashlib.sha256()
    for tokens, tensors in inputs:
        found.update(repr(tokens).encode())
        for name in ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts"):
            if name in tensors:
                found.update(torch.as_tensor(tensors[name]).float().numpy().tobytes())
    return found.hexdigest()[:12]


@pytest.mark.heavy
@pytest.mark.parametrize("kind", KINDS)
def test_tokens_and_pixels_are_those_of_transformers_processor(qwen, kind):
    checkpoint, clips, found = open_checkpoint(qwen(kind)), [FRAMES, lossless_file(NOISE, rate=7)], {}
    with megaroll.load(qwen(kind)) as engine:
        for name, options in OPTIONS.items():
            processor = image_processors.build(
                engine.model.vision, checkpoint.image_settings, {"video_processor": options}
            )
            controller = megaroll.VLMTextGenerationController(engine.model, tokenizer(), processor)
            found[name] = digest(controller.tokenize_prompt(question(video)) for video in clips)
    assert found == dict(zip(OPTIONS, DIGESTS[kind], strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_the_digests_are_those_of_transformers_processor(qwen, kind):
    pytest.importorskip("torchvision")
    reference, found = Reference(qwen(kind)), {}
    names = ("Qwen2VL", "Qwen2_5_VL") if kind == "qwen2_5_vl" else ("Qwen3VL", "Qwen3VL")
    text = reference.tokenizer.apply_chat_template(question(None), add_generation_prompt=True, tokenize=False)
    for name, options in OPTIONS.items():
        settings = copy.deepcopy(PIXELS | {"fps": None if "num_frames" in options else 2} | options)
        their_videos = getattr(transformers, f"{names[0]}VideoProcessor")(**settings)
        processor = getattr(transformers, f"{names[1]}Processor")(reference.images, reference.tokenizer, their_videos)
        listed = {"fps": settings["fps"] or 2, "frames_indices": list(range(len(FRAMES)))}
        outputs = [
            processor(
                text=text,
                images=[picture(7)],
                videos=[array],
                video_metadata=[metadata | {"total_num_frames": len(array)}],
                do_sample_frames=array is NOISE,
                return_tensors="pt",
            )
            for array, metadata in ((np.stack(FRAMES), listed), (NOISE, {"fps": 7}))
        ]
        found[name] = digest((each.input_ids[0].tolist(), each) for each in outputs)
    assert found == dict(zip(OPTIONS, DIGESTS[kind], strict=True))


@pytest.mark.parametrize(
    ("container", "codec"), [("mp4", "mpeg4"), ("webm", "libvpx"), ("avi", "mpeg4"), ("gif", "gif")]
)
def test_a_file_gives_the_pixels_of_its_frames(loaded, container, codec):
    content, controller = video_file(4, 2, container=container, codec=codec), loaded[1].text_generation_controller
    of_file, of_frames = (controller.tokenize_prompt(question(each)) for each in (content, decoded(content)))
    assert digest([of_file]) == digest([of_frames])


def test_a_bad_video_fails_alone(loaded, tmp_path, monkeypatch):
    _, engine, _ = loaded
    (other := tmp_path / "other.mp4").write_bytes(content := video_file(12))
    with limit("Frames of a video that is given as a list") as most:
        too_many = [FRAMES[0]] * (most + 1)
    with limit("Pixels of all frames of a video file") as most:
        assert most == videos.MAX_DECODED_PIXELS
    monkeypatch.setattr(videos, "MAX_DECODED_PIXELS", 20 * 48 * 32)
    bad = {
        "it is damaged": question(content[: len(content) // 2]),
        "or no MP4": question(f"ffconcat version 1.0\nfile '{other}'\n".encode()),
        "does not fetch URLs": question("https://example.invalid/a.mp4"),
        "differ in size": question([FRAMES[0], picture(0, 9, 9)]),
        "it has 0 frames": question([]),
        "2,049 frames": question(too_many),
        "its 21 frames have more than": question(video_file(21)),
        "max_length leaves": question(FRAMES, min_pixels=10**8, max_pixels=10**8),
        "fps must be": question(FRAMES, fps=-1),
        "'video_start'": question(FRAMES, video_start=1),
    }
    results = engine.generate([*bad.values(), question(str(other))], None, PARAMS)
    for cause, result in zip(bad, results, strict=False):
        assert cause in result.error and "Cannot use video 1" in result.error
    assert results[-1].error is None and VIDEO_TOKEN in results[-1].prompt_tokens


def test_a_video_that_is_too_large_or_too_long_is_refused(qwen):
    with megaroll.load(qwen("qwen2_5_vl")) as engine:
        with limit("Pixels of a video once it is resized") as most, pytest.raises(InvalidInputError, match=f"{most:,}"):
            engine.text_generation_controller.tokenize_prompt(question(FRAMES, min_pixels=most, max_pixels=most))
        with limit("Seconds of all videos of a prompt for Qwen2.5-VL") as most:
            within, past = engine.generate(
                [question(FRAMES[:4], fps=2 / (most + more)) for more in (-1, 1)], None, PARAMS
            )
            (twice,) = engine.generate(question(FRAMES[:4], fps=3 / most) * 2, None, PARAMS)
    assert within.error is None and all(f"more than {most:,} seconds" in each.error for each in (past, twice))


def test_a_model_of_tiles_refuses_video(tiny_vlm_folder):
    with megaroll.load(tiny_vlm_folder("clip")) as engine:
        assert "takes no video" in engine.generate(question(FRAMES), None, PARAMS)[0].error


@pytest.mark.heavy
def test_the_server_gives_the_bits_of_the_python_api(qwen, tmp_path):
    picture(0, 57, 35).save(path := tmp_path / "picture.png")
    image, video = (f"data:;base64,{base64.b64encode(each).decode()}" for each in (path.read_bytes(), video_file(12)))
    parts = [
        {"type": "image_url", "image_url": {"url": image}, "max_pixels": 640},
        {"type": "video_url", "video_url": {"url": video}, "fps": 4},
    ]
    messages = [{"role": "user", "content": parts}]
    with megaroll.load(qwen("qwen3_vl")) as engine:
        (expected,) = engine.generate(messages, None, PARAMS)
    body = {"model": "tiny", "seed": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": True}
    with serving(qwen("qwen3_vl")) as server:
        (choice,) = server.post("/v1/chat/completions", body | {"messages": messages})["choices"]
        assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == expected.generated_log_probs
        most = PIXELS["size"]["longest_edge"]
        for part in parts:
            for name in ("min_pixels", "max_pixels"):
                within, past = (
                    server.send("/v1/chat/completions", body | {"messages": [{"role": "user", "content": [own]}]})
                    for own in (part | {name: most}, part | {name: most + 1})
                )
                assert (within.status_code, past.status_code) == (200, 400), within.text
                assert f"{name} may be at most the server's max_pixels, {most:,}" in past.text
        for source in (str(path), [str(path)], {"url": str(path)}):
            local = chat("Why?")
            local[0]["content"].append({"type": "video", "video": source})
            assert "must be a data URL" in server.send("/v1/chat/completions", body | {"messages": local}).text
