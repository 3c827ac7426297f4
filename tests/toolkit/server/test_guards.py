"""A server as one would expose it: a key, no control routes and a short queue. Its model takes images."""

import base64
import http.server
import io
import signal
import socket
import sys
import threading

import pytest
from support import tiny_vlm
from support.command import MEGAROLL, TIMEOUT, assert_one_line, run, run_here
from support.limits import limit
from support.server import serving
from support.traffic import bits_of, completion, expected_bits
from tokenizers import Tokenizer, processors

import megaroll
from megaroll import web
from megaroll.server import routes

KEY = {"headers": {"Authorization": "Bearer sesame"}}
SAMPLING = {"seed": 4, "max_tokens": 6}
MAX_BODY = 100_000


def png():
    tiny_vlm.picture(0).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    """Its tokenizer starts a text with a BOS."""
    folder = tiny_vlm.save_tiny_vlm("clip", tmp_path_factory.mktemp("vlm"))
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer.save(path)
    return folder


@pytest.fixture(scope="module")
def guarded(vlm):
    flags = ["--max-queue", 64, "--max-body-bytes", MAX_BODY, "--image-host", "127.0.0.1"]
    # In a fresh interpreter, since test_sigterm_drains reads what that prints as it exits.
    with serving(vlm, *flags, launcher=(MEGAROLL,), MEGAROLL_API_KEY="sesame") as server:
        yield server


@pytest.fixture(scope="module")
def files():
    """A web server of our own, and the paths that it was asked for."""
    asked, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            if self.path == "/stalled":
                over.wait()
            self.wfile.write(bytes(MAX_BODY + 1) if self.path == "/large" else png())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener.server_port, asked
        over.set()
        listener.shutdown()


def ask(server, part):
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    body = {"messages": messages, "logprobs": True, "return_token_ids": True, **SAMPLING}
    return server.send("/v1/chat/completions", body, **KEY)


def test_the_key_guards_every_route_but_health(guarded):
    for route in (route for router in routes.routers(speaks=False) for route in router.routes):
        for headers in ({}, {"Authorization": "Bearer sésame"}):
            status = guarded.send(route.path, method=min(route.methods), headers=headers).status_code
            assert status == (200 if route.path == "/health" else 401), route.path


def test_control_routes_are_off(guarded):
    paths = {
        route.path
        for module in (routes.control, routes.weights, routes.sharded_weights)
        for route in module.router.routes
    }
    assert paths - routes.weights.REFUSED.keys() == {*web.CONTROL_ROUTES, *web.TRANSFER_ROUTES}
    for path in web.CONTROL_ROUTES + web.TRANSFER_ROUTES:
        response = guarded.send(path, **KEY)
        assert response.status_code == 403 and "--enable-control" in response.json()["error"]["message"]


def test_a_body_of_unstated_length_is_counted(guarded):
    assert guarded.send("/tokenize", data=iter([b" " * MAX_BODY, b"{}"]), **KEY).status_code == 413


def test_text_offsets_leave_out_a_bos_that_the_text_lacks(guarded):
    body = {"prompt": "the sky is", "echo": True, "logprobs": 0, "guided_regex": "[a-z]{20}", **SAMPLING}
    (choice,) = guarded.post("/v1/completions", body, **KEY)["choices"]
    first, *others = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    assert first == ("<|start|>", 0) and all(choice["text"].startswith(*pair) for pair in others)


def test_images_give_the_bits_of_the_python_api(guarded, vlm, files):
    encoded, chat = base64.b64encode(png()).decode(), tiny_vlm.chat("What?", png())
    with megaroll.load(vlm, device="cpu", num_threads=1) as engine:
        expected, plain = (
            expected_bits(engine, [chat], **SAMPLING),
            {"sampling_params": megaroll.SamplingParams(**SAMPLING)},
        )
        (from_text,) = engine.generate("<image>What?", png(), **plain)
    for url in (f"data:image/png;base64,{encoded}", f"http://127.0.0.1:{files[0]}/picture"):
        (choice,) = ask(guarded, {"type": "image_url", "image_url": {"url": url}}).json()["choices"]
        assert [(choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]])] == expected
    body = {"text": "<image>What?", "image_data": [encoded], "return_logprob": True}
    answer = guarded.post("/generate", body | {"sampling_params": {"sampling_seed": 4, "max_new_tokens": 6}}, **KEY)
    assert [row[0] for row in answer["meta_info"]["output_token_logprobs"]] == from_text.generated_log_probs
    # TRL has the images rendered, and then sends their features with tokens of its own.
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    features = guarded.post("/v1/chat/completions/render", {"messages": messages}, **KEY)["features"]
    sampling = SAMPLING | {"logprobs": 0}
    body = {"token_ids": from_text.prompt_tokens, "features": features, "sampling_params": sampling}
    (choice,) = guarded.post("/inference/v1/generate", body, **KEY)["choices"]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == from_text.generated_log_probs
    assert ask(guarded, {"type": "image", "url": "data:;base64,AAAA"}).status_code == 400


def test_no_spelling_of_an_image_names_a_file(guarded, tmp_path):
    (path := tmp_path / "picture").write_bytes(png())
    for source in (str(path), path.as_uri(), {"url": str(path)}, {"path": str(path)}, {"url": {"path": str(path)}}):
        for kind in ("image", "image_url", "input_image"):
            for key in ("image", "image_url", "url", "path"):
                assert "must be a data URL" in ask(guarded, {"type": kind, key: source}).text
        assert guarded.send("/generate", {"text": "<image>", "image_data": source}, **KEY).status_code == 400


def test_images_are_counted_before_any_is_read(guarded):
    with limit("Images of a request to the server") as most:
        for count in (most, most + 1):
            response = guarded.send("/generate", {"text": "a", "image_data": ["A"] * count}, **KEY)
            assert response.status_code == 400 and (f"at most {most:,} images" in response.text) == (count > most)


def test_fetching_is_bounded(guarded, files):
    port, asked = files
    asked.clear()
    for url, cause in (
        (f"http://localhost:{port}/picture", "--image-host"),
        (f"http://127.0.0.1@localhost:{port}/picture", "--image-host"),
        (f"http://127.0.0.1:{port}/moved", "status 302"),
        (f"http://127.0.0.1:{port}/large", "bytes of images"),
    ):
        response = ask(guarded, {"type": "image_url", "image_url": url})
        assert response.status_code == 400 and cause in response.text
    assert asked == ["/moved", "/large"]


@pytest.mark.slow
def test_fetching_gives_up(guarded, files):
    with limit("Seconds to fetch the images of a request") as most:
        response = ask(guarded, {"type": "image_url", "image_url": f"http://127.0.0.1:{files[0]}/stalled"})
    assert f"more than {most} seconds" in response.text


def test_sigterm_drains(guarded):
    """The last use of this server."""
    body = completion([5, 6], n=64, max_tokens=100, ignore_eos=True, seed=0, stream=True)
    events = guarded.events("/v1/completions", body, **KEY)
    received = [next(events)]
    guarded.process.send_signal(signal.SIGTERM)
    assert sum(len(tokens) for event in [*received, *events] for tokens, _ in bits_of(event)) == 6400
    assert guarded.process.wait(TIMEOUT) == 0
    assert "Traceback" not in guarded.log and "leaked" not in guarded.log


def test_mistakes_in_the_command_are_one_line(capfd, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line(run_here(capfd, "serve", tmp_path, "--port", taken.getsockname()[1]), "change --host or --port")
    assert_one_line(run_here(capfd, "serve", tmp_path, "--lora", "folder"), "NAME=FOLDER")
    assert_one_line(run_here(capfd, "serve", tmp_path, "--control-root", tmp_path), "add --enable-control")
    assert_one_line(run_here(capfd, "serve", tmp_path, "--api-key", ""), "key is empty")
    without = "import sys; sys.modules['fastapi'] = sys.modules['torch'] = None; from megaroll.cli import main; main()"
    assert_one_line(run(sys.executable, "-c", without, "serve", tmp_path), "pip install 'megaroll[serve]'")
    assert " torch\n" not in run(MEGAROLL, "serve", "--help", PYTHONPROFILEIMPORTTIME="1").stderr
