"""`megaroll generate`."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from megaroll.base.errors import InvalidInputError
from megaroll.cli import console, image_fields, launch, prompts
from megaroll.cli.flags import ModelFlags, SamplingFlags, option, parse_pairs
from megaroll.cli.output import Printer, error_row, result_row
from megaroll.cli.progress import Meter
from megaroll.cli.prompts import Prompt
from megaroll.cli.request_flags import RequestFlags, RowParams
from megaroll.results_file import ResultsFile

if TYPE_CHECKING:
    from megaroll.engines.text import TextEngine

logger = logging.getLogger(__name__)

_Finished = tuple[list[dict[str, Any]], int]  # A prompt's rows, and its number of tokens.

_MAX_ROW_WARNINGS = 10
_input = partial(option, "Input")
_output = partial(option, "Output")


@dataclass(frozen=True, kw_only=True)
class InputFlags:
    prompt: Annotated[list[str] | None, _input("A prompt. Repeatable.", "--prompt", "-p", metavar="TEXT")] = None
    prompt_tokens: Annotated[
        list[str] | None, _input("A prompt as token ids, such as 5,17,3. Repeatable.", metavar="IDS")
    ] = None
    input: Annotated[
        Path | None, _input("A .txt, .jsonl, .json or .csv file of prompts.", "--input", "-i", metavar="FILE")
    ] = None
    prompt_field: Annotated[
        str | None, _input("The field to read. Default: prompt, messages or prompt_tokens.", metavar="NAME")
    ] = None
    encoding: Annotated[str | None, _input("The file's encoding. Default: UTF-8, or its byte order mark's.")] = None
    chat: Annotated[bool, _input("Send each text as a user's message, through the chat template.", "--chat")] = False
    chat_template_kwarg: Annotated[
        list[str] | None,
        _input("A variable of the chat template, such as enable_thinking=false. Repeatable.", metavar="KEY=VALUE"),
    ] = None
    image: Annotated[
        list[Path] | None, _input("An image for every prompt, before its row's own. Repeatable.", metavar="FILE")
    ] = None

    def __post_init__(self) -> None:
        if (self.input is None) != bool(self.prompt or self.prompt_tokens):
            raise InvalidInputError("Give the prompts in one way: --prompt TEXT, --prompt-tokens IDS or --input FILE.")

    @property
    def chat_settings(self) -> dict[str, Any]:
        return parse_pairs("--chat-template-kwarg", self.chat_template_kwarg)

    def read(self) -> list[Prompt]:
        if self.input is None:
            rows = prompts.from_flags(self.prompt or [], self.prompt_tokens or [], chat=self.chat)
        else:
            rows = prompts.from_file(self.input, chat=self.chat, field=self.prompt_field, encoding=self.encoding)
        shared = tuple(image_fields.existing(str(path), "--image") for path in self.image or ())
        return [dataclasses.replace(row, images=shared + row.images) for row in rows] if shared else rows


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    output: Annotated[
        Path | None, _output("Write JSON lines here as they finish.", "--output", "-o", metavar="FILE")
    ] = None
    resume: Annotated[bool, _output("Complete the output of a run that was stopped.", "--resume")] = False
    overwrite: Annotated[bool, _output("Replace an output that exists.", "--overwrite")] = False
    format: Annotated[
        Literal["jsonl", "text"] | None, _output("For standard output. Default: text on a terminal, else jsonl.")
    ] = None

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise InvalidInputError("Choose one of --resume and --overwrite.")
        if self.resume and self.output is None:
            raise InvalidInputError("--resume needs the --output of the run to complete.")
        if self.format == "text" and self.output is not None:
            raise InvalidInputError("--output is always JSON lines; for text, redirect standard output.")


@dataclass(frozen=True)
class _Plan:
    """What rank 0 decides and tells the others, so only its machine needs the input and output files."""

    todo: dict[int, Prompt]  # By index in the input.
    chosen: dict[str, Any]  # Keywords of `load` that a resumed run must repeat.
    num_done: int


def generate(
    model: ModelFlags, inputs: InputFlags, outputs: OutputFlags, sampling: SamplingFlags, requests: RequestFlags
) -> None:
    """Generate text from prompts."""
    each = RowParams(sampling.params(), requests.structure(), requests.lora)
    params = each.shared
    with ExitStack() as stack:
        file: ResultsFile | None = None

        def prepare() -> _Plan:
            nonlocal file
            all_prompts = [each.checked(prompt) for prompt in inputs.read()]
            if inputs.chat_settings and not any(prompt.is_chat for prompt in all_prompts):
                raise InvalidInputError("--chat-template-kwarg needs a chat; add --chat, or give rows with messages.")
            if outputs.output is not None:
                if inputs.input and outputs.output.exists() and outputs.output.samefile(inputs.input):
                    raise InvalidInputError("--output is the input file; choose another.")
                settings = _settings(model, sampling, inputs, all_prompts) | each.settings()
                file = ResultsFile(outputs.output, settings, resume=outputs.resume, overwrite=outputs.overwrite)
                stack.callback(file.close)
            done = file.done if file else set()
            todo = {index: prompt for index, prompt in enumerate(all_prompts) if index not in done}
            return _Plan(todo, file.chosen if file else {}, len(done))

        if model.ranks_to_start:
            prepare()  # Find mistakes before any rank starts.
            stack.close()
            return model.run_ranks()

        stream = stack.enter_context(console.results_stream())
        plan = launch.on_first_rank(prepare)
        chosen = plan.chosen or launch.on_first_rank(model.choose)
        runnable = any(prompt.error is None for prompt in plan.todo.values())
        engine = stack.enter_context(model.load(**chosen)) if runnable else None
        if engine is not None:
            engine.model.architecture.require_text("`megaroll generate`")
        if inputs.image and engine is not None and engine.model.architecture.vision is None:
            raise InvalidInputError(f"{model.source} is a text model, which reads no images; leave --image out.")
        if engine is not None and params.lora is not None:
            engine.add_lora(params.lora)  # so that a bad one is one error, and not one for each row
        finished = stack.enter_context(closing(_finished_prompts(engine, plan.todo, each, inputs.chat_settings)))

        if launch.rank() != 0:
            for _ in finished:
                pass
        elif file is not None:
            file.start(chosen)
            _report(finished, file, plan)
        else:
            as_text = outputs.format == "text" if outputs.format else stream.isatty()
            _report(finished, Printer(stream, as_text=as_text, labelled=len(plan.todo) * params.n > 1), plan)


def _settings(model: ModelFlags, sampling: SamplingFlags, inputs: InputFlags, rows: list[Prompt]) -> dict[str, Any]:
    """All that shapes the rows. The layout, batching and cache do not, so a run may resume with others."""
    digest = hashlib.sha256()
    for prompt in rows:
        digest.update(json.dumps([prompt.place, prompt.row, prompt.value, *prompt.images]).encode())
    return {
        **model.shaping_settings(),
        "iteration": model.iteration,
        **dataclasses.asdict(sampling),
        "chat": inputs.chat,
        "chat_template_kwarg": inputs.chat_settings or None,
        "input": digest.hexdigest(),
        "num_prompts": len(rows),
    }


def _finished_prompts(
    engine: "TextEngine | None", todo: dict[int, Prompt], each: RowParams, chat_settings: dict[str, Any]
) -> Generator[_Finished, None, None]:
    malformed = [index for index, prompt in todo.items() if prompt.error]
    for index in malformed[:_MAX_ROW_WARNINGS]:
        logger.warning("%s: %s", todo[index].place, todo[index].error)
    if len(malformed) > _MAX_ROW_WARNINGS:
        logger.warning("%d more rows are malformed; the output names each.", len(malformed) - _MAX_ROW_WARNINGS)
    for index in malformed:
        yield [error_row(todo[index], index, sample) for sample in range(each.shared.n)], 0
    if engine is not None:
        from megaroll.controllers.image_prompts import MultimodalPrompt

        values = {index: prompt.value for index, prompt in todo.items() if prompt.value is not None}
        prompts: list[Any] = list(values.values())
        if engine.model.architecture.vision is not None:
            prompts = [MultimodalPrompt(value, todo[index].images) for index, value in values.items()]
        elif any(prompt.images for prompt in todo.values()):
            logger.warning("This is a text model, so it does not see the rows' images.")
        params = [each.of(todo[index]) for index in values]
        finished = engine._calls.generate_as_finished(
            prompts, params, indexes=list(values), chat_settings=chat_settings
        )
        for results in finished:
            prompt = todo[results[0].prompt_index]
            yield [result_row(prompt, result) for result in results], len(results[0].prompt_tokens or ())


def _report(finished: Iterator[_Finished], sink: ResultsFile | Printer, plan: _Plan) -> None:
    if plan.num_done:
        console.stderr.print(f"Resuming: {plan.num_done:,} of {plan.num_done + len(plan.todo):,} prompts are done.")
    with Meter(len(plan.todo)) as meter:
        try:
            for rows, num_prompt_tokens in finished:
                sink.write(rows)
                meter.add(rows, num_prompt_tokens)
        except KeyboardInterrupt:
            if isinstance(sink, Printer):
                sink.finish()
            else:
                console.stderr.print("Interrupted. To complete the output, repeat the command with --resume.")
            raise
        sink.finish()
    console.stderr.print(meter.summary())
    if meter.num_failed == plan.num_done + len(plan.todo):
        raise typer.Exit(1)
