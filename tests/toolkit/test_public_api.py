"""public_api.txt pins the public API. Once released, a line may gain optional arguments, and may never go.

To rewrite it after adding to the API: PYTHONPATH=tests python tests/toolkit/test_public_api.py
"""

import dataclasses
import inspect
import re
from pathlib import Path

import typer
from support.doc_examples import PAGES

import megaroll
from megaroll import inference, rl
from megaroll.base.options import EngineOptions
from megaroll.cli import app
from megaroll.controllers.request import Request
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.frontend.streaming import Chunk
from megaroll.engines.scheduling.scheduler import Scheduler
from megaroll.engines.speech.audio import SpeechChunk
from megaroll.engines.weights.update import WeightUpdate
from megaroll.router import app as router
from megaroll.server import routes

PINNED = Path(__file__).with_name("public_api.txt")
RESULTS = {"result": Request, "speech result": SpeechRequest, "chunk": Chunk, "speech chunk": SpeechChunk}
INTERNAL = {"PER_TOKEN", "decoding", "failure", "voice", "turn_start", "copy", "capture_stats"}
INTERNAL |= {"chat_settings", "environment_images", "latest_turn"}
# Of the other classes, only the constructor is public.
ALL_MEMBERS = re.compile(r"Engine$|LLM$|Params$|^rl\.")


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def fields(name, kind):
    for field in dataclasses.fields(kind):
        if field.name not in INTERNAL:
            yield f"{name}.{field.name}" + ("" if field.default is dataclasses.MISSING else f" = {field.default!r}")


def described(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    if dataclasses.is_dataclass(value):
        yield from fields(name, value)
    else:
        yield name + ("" if issubclass(value, Exception) else signature(value.__init__))
    skipped = INTERNAL | set(getattr(value, "__dataclass_fields__", ()))
    for member, attribute in vars(value).items():
        is_public = not member.startswith("_") and member not in skipped and ALL_MEMBERS.search(name)
        if is_public or member == "tokenize_prompt":
            yield f"{name}.{member}" + ("" if isinstance(attribute, property) else signature(getattr(value, member)))


def python_api():
    for name in dir(megaroll):
        yield from described(name, getattr(megaroll, name))
    for name in rl.__all__:
        yield from described(f"rl.{name}", getattr(rl, name))
    for name in inference.__all__:
        yield from described(f"inference.{name}", getattr(inference, name))
    yield from (f"update.{name}" + signature(getattr(WeightUpdate, name)) for name in ("add", "commit", "abort"))
    yield "scheduler.add_request" + signature(Scheduler.add_request)
    yield from fields("options", EngineOptions)
    for name, kind in RESULTS.items():  # Megatron's fields change with its releases
        yield from (f"{name}.{field}" for field in kind.__annotations__ if field not in INTERNAL)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            default = "" if parameter.default in (None, False) else f" = {parameter.default!r}"
            yield f"megaroll {name} {' '.join(parameter.opts)}{default}"


def http_routes():
    for route in (route for each in routes.routers(speaks=False) for route in each.routes):
        yield f"serve {','.join(sorted(route.methods))} {route.path.replace('{name:path}', 'NAME')}"
    for path in (*router.FORWARDED_ROUTES, *router.CONTROL_ROUTES, *router.STATE_ROUTES, *router.WORKER_ROUTES):
        yield f"route {path}"


def public_api():
    return sorted({*python_api(), *flags(), *http_routes()})


def test_it_is_as_pinned():
    assert public_api() == PINNED.read_text().splitlines()


def test_all_of_it_is_in_the_docs():
    docs = "\n".join(page.read_text() for page in PAGES)
    quoted = " ".join(re.findall(r"```.*?```|`[^`\n]+`", docs, re.DOTALL))
    names = [re.split(r"\(| =", line)[0].rpartition(".")[2] for line in python_api()]
    names += [line.split()[2] for line in flags() if " --" in line] + [line.split()[-1] for line in http_routes()]
    missing = {name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", quoted)}
    assert missing - {"--n"} == set()  # the docs write -n, since torchrun takes --n for its own


if __name__ == "__main__":
    PINNED.write_text("\n".join(public_api()) + "\n")
