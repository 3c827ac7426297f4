"""`megaroll generate`."""

import dataclasses
import hashlib
import itertools
import json
import logging
from array import array
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from megaroll.base.errors import InvalidInputError
from megaroll.cli import batch_job, console, exports, image_fields, launch, openai_batch, prompts
from megaroll.cli.flags import ModelFlags, SamplingFlags, option, parse_pairs
from megaroll.cli.output import Printer, error_row, result_row, with_reply
from megaroll.cli.progress import Finished, TokenMeter
from megaroll.cli.prompts import Prompt
from megaroll.cli.request_flags import RequestFlags, RowParams
from megaroll.cli.spool import Spool
from megaroll.results_file import ResultsFile

if TYPE_CHECKING:
    from megaroll.engines.frontend.intake import RequestGroup
    from megaroll.engines.text import TextEngine

logger = logging.getLogger(__name__)

_input = partial(option, "Input")
_output = partial(option, "Output")
NoAddSpecialTokens = Annotated[
    bool, _input("Do not let the tokenizer add special tokens, such as BOS, to a text.", "--no-add-special-tokens")
]


@dataclass(frozen=True, kw_only=True)
class InputFlags:
    prompt: Annotated[list[str] | None, _input("A prompt. Repeatable.", "--prompt", "-p", metavar="TEXT")] = None
    prompt_tokens: Annotated[
        list[str] | None, _input("A prompt as token ids, such as 5,17,3. Repeatable.", metavar="IDS")
    ] = None
    input: Annotated[
        Path | None, _input("A .txt, .jsonl, .json, .csv or .parquet file of prompts.", "--input", "-i", metavar="FILE")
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
    system_prompt: Annotated[str | None, _input("Put this before every prompt that has none.", metavar="TEXT")] = None
    row_settings: Annotated[
        bool, _input("Apply each row's sampling parameters, tools, system prompt and variables.", "--row-settings")
    ] = False
    no_add_special_tokens: NoAddSpecialTokens = False
    image: Annotated[
        list[Path] | None, _input("An image for every prompt, before its row's own. Repeatable.", metavar="FILE")
    ] = None

    def __post_init__(self) -> None:
        if (self.input is None) != bool(self.prompt or self.prompt_tokens):
            raise InvalidInputError("Give the prompts in one way: --prompt TEXT, --prompt-tokens IDS or --input FILE.")

    @cached_property
    def chat_settings(self) -> dict[str, Any]:
        return parse_pairs("--chat-template-kwarg", self.chat_template_kwarg)

    def chat_settings_of(self, prompt: Prompt) -> dict[str, Any]:
        own = prompt.settings or {}
        tools = {"tools": own["tools"]} if "tools" in own else {}
        return self.chat_settings | own.get("chat_template_kwargs", {}) | tools

    def read(self) -> Iterable[Prompt]:
        rows: Iterable[Prompt]
        if self.input is None:
            rows = prompts.from_flags(self.prompt or [], self.prompt_tokens or [], chat=self.chat)
        else:
            rows = prompts.from_file(self.input, chat=self.chat, field=self.prompt_field, encoding=self.encoding)
        shared = tuple(image_fields.existing(str(path), "--image") for path in self.image or ())
        return (dataclasses.replace(row, images=shared + row.images) for row in rows) if shared else rows


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    output: Annotated[
        Path | None,
        _output("A .jsonl, .parquet, .json, .csv or .tsv file for the results.", "--output", "-o", metavar="FILE"),
    ] = None
    resume: Annotated[bool, _output("Complete the output of a run that was stopped.", "--resume")] = False
    overwrite: Annotated[bool, _output("Replace an output that exists.", "--overwrite")] = False
    format: Annotated[
        Literal["jsonl", "text"] | None, _output("For standard output. Default: text on a terminal, else jsonl.")
    ] = None
    separate_reasoning: Annotated[
        bool, _output("Also give each reply's reasoning, content and tool calls apart.", "--separate-reasoning")
    ] = False

    def __post_init__(self) -> None:
        if self.output is not None:
            exports.check_suffix(self.output)
        batch_job.check_resume_flags(self.resume, self.overwrite)
        if self.resume and self.output is None:
            raise InvalidInputError("--resume needs the --output of the run to complete.")
        if self.format == "text" and self.output is not None:
            raise InvalidInputError("--output takes its format from its suffix; for text, redirect standard output.")


def generate(
    model: ModelFlags, inputs: InputFlags, outputs: OutputFlags, sampling: SamplingFlags, requests: RequestFlags
) -> None:
    """Generate text from prompts."""
    each = RowParams(sampling.params(), requests.structure(), requests.lora, inputs.system_prompt, inputs.row_settings)
    params = each.shared

    def open_results(rows: Spool[Prompt]) -> ResultsFile | None:
        if inputs.chat_settings and not any(prompt.is_chat for prompt in rows):
            raise InvalidInputError("--chat-template-kwarg needs a chat; add --chat, or give rows with messages.")
        if outputs.output is None:
            return None
        if inputs.input and outputs.output.exists() and outputs.output.samefile(inputs.input):
            raise InvalidInputError("--output is the input file; choose another.")
        settings = _settings(model, sampling, inputs, rows) | each.settings()
        settings["separate_reasoning"] = outputs.separate_reasoning or None
        counts = array("i", map(each.num_samples, rows)) if any(prompt.settings for prompt in rows) else ()
        keywords = {"resume": outputs.resume, "overwrite": outputs.overwrite, "counts": counts}
        return exports.open_results(outputs.output, settings, **keywords)

    def read() -> Iterable[Prompt]:
        return each.checked(inputs.read(), warns=not model.ranks_to_start)  # rank 0 reads them again

    with batch_job.BatchJob(model, read, open_results) as job:
        if model.ranks_to_start:
            return job.run_ranks()
        stream = job.enter_context(console.results_stream())
        plan = job.plan()
        engine = job.load(plan)
        if engine is not None:
            engine.model.architecture.require_text("`megaroll generate`")
            if inputs.image and engine.model.architecture.vision is None:
                raise InvalidInputError(f"{model.source} is a text model, which reads no images; leave --image out.")
            if params.lora is not None:
                engine.add_lora(params.lora)  # so that a bad adapter is one error, and not one for each row
        results = job.enter_context(closing(_generate(engine, job.runnable(), each, inputs)))
        if launch.rank() != 0:
            return batch_job.drain(results)

        sink: ResultsFile | Printer
        if job.file is None:
            as_text = outputs.format == "text" if outputs.format else stream.isatty()
            sink = Printer(stream, as_text=as_text, labelled=plan.num_todo * params.n > 1)
        else:
            sink = job.file
            sink.start(plan.chosen)
        if plan.num_done:
            console.stderr.print(f"Resuming: {plan.num_done:,} of {plan.num_rows:,} prompts are done.")
        refused = (_refused(index, prompt, params.n) for index, prompt in job.malformed(plan))
        as_rows = partial(_finished, engine, inputs, outputs.separate_reasoning)
        finished = (as_rows(job.in_flight.pop(samples[0].prompt_index), samples) for samples in results)
        batch_job.write_results(itertools.chain(refused, finished), sink, TokenMeter(plan.num_todo), plan)


def _settings(model: ModelFlags, sampling: SamplingFlags, inputs: InputFlags, rows: Spool[Prompt]) -> dict[str, Any]:
    """All that the results depend on. A run may resume with another layout, batch size or cache size."""
    digest = hashlib.sha256()
    for prompt in rows:
        digest.update(json.dumps([prompt.place, prompt.row, prompt.value, *prompt.images]).encode())
    return {
        **model.shaping_settings(),
        "iteration": model.iteration,
        **dataclasses.asdict(sampling),
        "after_reasoning": sampling.after_reasoning or None,
        "system_prompt": inputs.system_prompt,
        "row_settings": inputs.row_settings or None,
        "chat": inputs.chat,
        "chat_template_kwarg": inputs.chat_settings or None,
        "no_add_special_tokens": inputs.no_add_special_tokens or None,  # None, as in runs from before the flag
        "input": digest.hexdigest(),
        "num_prompts": len(rows),
    }


def _generate(
    engine: "TextEngine | None", rows: Iterable[tuple[int, Prompt]], each: RowParams, inputs: InputFlags
) -> Generator["RequestGroup", None, None]:
    if engine is None:
        return
    from megaroll.controllers.image_prompts import MultimodalPrompt
    from megaroll.engines.core import EngineCore
    from megaroll.engines.frontend.window import NumberedPrompt

    def numbered() -> Iterator[NumberedPrompt]:
        sees_images = engine.model.architecture.vision is not None
        warned = False
        for index, prompt in rows:
            if prompt.images and not (sees_images or warned):
                logger.warning("This is a text model, so it does not see the rows' images.")
                warned = True
            value = MultimodalPrompt(prompt.value, prompt.images) if sees_images else prompt.value
            yield NumberedPrompt(index, value, each.of(prompt), inputs.chat_settings_of(prompt))

    core = EngineCore.of(engine)
    yield from core.generate_as_finished(numbered(), add_special_tokens=not inputs.no_add_special_tokens)


def _refused(index: int, prompt: Prompt, num_samples: int) -> Finished:
    return Finished([error_row(prompt, index, sample) | _custom_id(prompt) for sample in range(num_samples)])


def _custom_id(prompt: Prompt) -> dict[str, Any]:
    return {"custom_id": str(prompt.row["custom_id"]), "response": None} if prompt.is_request else {}


def _finished(engine: Any, inputs: InputFlags, separates: bool, prompt: Prompt, samples: "RequestGroup") -> Finished:
    rows = []
    for sample in samples:
        row = result_row(prompt, sample) | _custom_id(prompt)
        try:
            message = None
            if not sample.error and (separates or (prompt.is_request and prompt.is_chat)):
                message = engine.parse(sample, inputs.chat_settings_of(prompt).get("tools"))
            if not sample.error and prompt.is_request:
                row["response"] = openai_batch.response(prompt.row, sample, message if prompt.is_chat else None)
        except InvalidInputError as error:  # the sample is kept
            row |= {"finish_reason": "error", "error": f"{prompt.place}: {error}"}
        rows.append(with_reply(row, message or {}) if separates else row)
    return Finished(rows, num_prompt_tokens=len(samples[0].prompt_tokens or ()))
