"""`megaroll eval`."""

import dataclasses
import math
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, InvalidInputError
from megaroll.cli import console, launch
from megaroll.cli.flags import ModelFlags, option, parse_iteration, parse_pairs
from megaroll.evaluation.iterations import Selection

if TYPE_CHECKING:
    from megaroll.evaluation.curves import Curves
    from megaroll.evaluation.sweep import Sweep
    from megaroll.evaluation.tasks import Task

_tasks = partial(option, "Tasks")
_lm_eval = partial(option, "For --tasks")
_files = partial(option, "For --loss and --answers")
_sweep = partial(option, "Sweep")
_SAMPLING = ("n", "max_tokens", "top_k", "top_p", "stop", "thinking_token_budget")


@dataclass(frozen=True, kw_only=True)
class TaskFlags:
    tasks: Annotated[list[str] | None, _tasks("lm-eval's tasks, groups, tags or patterns.", metavar="A,B")] = None
    loss: Annotated[
        list[Path] | None, _tasks("Loss on a file of texts, or a .bin and .idx pair. Repeatable.", metavar="FILE")
    ] = None
    answers: Annotated[
        list[Path] | None, _tasks("Accuracy on a file of prompts and answers. Repeatable.", metavar="FILE")
    ] = None
    limit: Annotated[int | None, _tasks("Only the first N rows or documents of each task.", metavar="N")] = None
    chat: Annotated[bool, _tasks("Send prompts through the chat template.", "--chat")] = False
    system_prompt: Annotated[str | None, _tasks("Put this before every prompt.", metavar="TEXT")] = None
    chat_template_kwarg: Annotated[
        list[str] | None,
        _tasks("A variable of the chat template, such as enable_thinking=false. Repeatable.", metavar="KEY=VALUE"),
    ] = None
    no_add_special_tokens: Annotated[
        bool,
        _tasks("Do not let the tokenizer add special tokens, such as BOS, to a prompt.", "--no-add-special-tokens"),
    ] = False
    seed: Annotated[int, _tasks("For sampling, and for choosing few-shot examples.")] = 1234

    include_path: Annotated[list[Path] | None, _lm_eval("A folder of task files. Repeatable.", metavar="DIR")] = None
    num_fewshot: Annotated[int | None, _lm_eval("Number of few-shot examples. Default: the task's.")] = None
    gen_kwarg: Annotated[
        list[str] | None, _lm_eval("Override a task's generation_kwargs. Repeatable.", metavar="KEY=VALUE")
    ] = None
    think_end_token: Annotated[
        str | None, _lm_eval("Grade what follows this text or token id, and stop only there.", metavar="TEXT")
    ] = None
    allow_unsafe_code: Annotated[
        bool, _lm_eval("Allow tasks that execute model-generated code.", "--allow-unsafe-code")
    ] = False

    text_field: Annotated[str, _files("The field with the text for --loss.", metavar="NAME")] = "text"
    prompt_field: Annotated[
        str | None, _files("Default: prompt, messages, prompt_tokens or question.", metavar="NAME")
    ] = None
    answer_field: Annotated[
        str | None, _files("Default: answer, answers, target or reward_model.ground_truth.", metavar="NAME")
    ] = None
    encoding: Annotated[str | None, _files("The files' encoding. Default: UTF-8, or a byte order mark's.")] = None
    match: Annotated[
        Literal["exact", "numeric", "math"] | None,
        _files("How answers are compared. Default: numeric if all are numbers, math if some have LaTeX."),
    ] = None
    scorer: Annotated[
        str | None, _files("Score with your own function, which may have verl's signature.", metavar="FILE.py:NAME")
    ] = None
    n: Annotated[int, _files("Samples per prompt. Above 1, pass@k is reported.", "--n", "-n")] = 1
    max_tokens: Annotated[int, _files("Maximum tokens to generate per answer.")] = 256
    temperature: Annotated[float | None, _files("Default: 0 for one sample, 1 for more.")] = None
    top_k: Annotated[int, _files("Sample from the k most likely tokens; 0 is off.")] = 0
    top_p: Annotated[float, _files("Sample from the most likely tokens whose probabilities sum to p.")] = 1.0
    stop: Annotated[list[str] | None, _files("Stop at this string. Repeatable.", metavar="TEXT")] = None
    after_reasoning: Annotated[bool, _files("Begin --stop where the reasoning ends.", "--after-reasoning")] = False
    thinking_token_budget: Annotated[int | None, _files("End the reasoning after this many tokens.")] = None

    def __post_init__(self) -> None:
        if not (self._names or self.loss or self.answers):
            raise InvalidInputError("Say what to evaluate: --tasks A,B, --loss FILE or --answers FILE.")
        if self.limit is not None:
            checks.integer("--limit", self.limit, 1, 2**31 - 1)
        if self.num_fewshot is not None:
            checks.integer("--num-fewshot", self.num_fewshot, 0)
        self._refuse_unused(
            ("include_path", "num_fewshot", "gen_kwarg", "think_end_token"), "--tasks", bool(self._names)
        )
        sampling = (*_SAMPLING, "match", "scorer", "temperature", "after_reasoning")
        self._refuse_unused(sampling, "--answers (for --tasks, use --gen-kwarg)", bool(self.answers))
        self._refuse_unused(("no_add_special_tokens",), "--tasks and --answers", bool(self._names or self.answers))
        self._refuse_unused(("chat_template_kwarg",), "--chat and --answers", bool(self.chat or self.answers))
        self._refuse_unused(("match",), "the built-in grader, not to --scorer", self.scorer is None)

    @property
    def _names(self) -> list[str]:
        return [name.strip() for names in self.tasks or () for name in names.split(",") if name.strip()]

    def _refuse_unused(self, names: tuple[str, ...], owner: str, is_given: bool) -> None:
        for name in () if is_given else names:
            if getattr(self, name) != getattr(TaskFlags, name):
                raise InvalidInputError(f"--{name.replace('_', '-')} applies only to {owner}; leave it out.")

    def read(self) -> list["Task"]:
        from megaroll.cli import eval_inputs
        from megaroll.controllers.prompts import is_chat
        from megaroll.evaluation.answers import AnswersTask
        from megaroll.evaluation.scorers import Scorer

        def chosen(*names: str) -> dict[str, Any]:
            return {name: getattr(self, name) for name in names}

        found: list[Task] = []
        reading = chosen("prompt_field", "answer_field", "encoding", "limit", "chat", "system_prompt")
        sampling = chosen(*_SAMPLING, "seed", "after_reasoning")
        variables = parse_pairs("--chat-template-kwarg", self.chat_template_kwarg)
        scorer = None if self.scorer is None else Scorer(self.scorer)
        sampling["temperature"] = float(self.n > 1) if self.temperature is None else self.temperature
        for path in self.answers or ():
            questions = eval_inputs.questions(path, has_scorer=scorer is not None, **reading)
            if variables and not any(is_chat(question.prompt) for question in questions):
                raise InvalidInputError(f"--chat-template-kwarg needs a chat; add --chat, or give {path} messages.")
            special = not self.no_add_special_tokens
            found.append(AnswersTask(path.stem, questions, sampling, self.match, special, variables, scorer))
        for path in self.loss or ():
            found.append(eval_inputs.loss_task(path, field=self.text_field, **chosen("encoding", "limit")))
        if not self._names:
            return found
        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or `datasets` calls home, even for local files
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or lm-eval forks this process, weights and all
        from megaroll.evaluation.lm_eval_tasks import TaskOptions, find_tasks

        options = TaskOptions(
            generation_kwargs=parse_pairs("--gen-kwarg", self.gen_kwarg),
            add_bos_token=False if self.no_add_special_tokens else None,
            chat_template_kwarg=variables or None,
            **chosen("limit", "num_fewshot", "chat", "system_prompt", "seed", "think_end_token"),
        )
        return [*find_tasks(self._names, self.include_path or [], options, self.allow_unsafe_code), *found]


@dataclass(frozen=True, kw_only=True)
class SweepFlags:
    output: Annotated[Path, _sweep("The folder for results, samples and the report.", "--output", "-o", metavar="DIR")]
    iterations: Annotated[
        str | None, _sweep("all, or numbers and ranges such as 100,500-2000:500. Default: the newest.", metavar="WHICH")
    ] = None
    watch: Annotated[bool, _sweep("Evaluate new checkpoints as training saves them.", "--watch")] = False
    poll_seconds: Annotated[float, _sweep("With --watch, the polling interval.")] = 10.0
    patience_seconds: Annotated[float | None, _sweep("With --watch, stop after this long with no new checkpoint.")] = (
        None
    )
    overwrite: Annotated[bool, _sweep("Discard the folder's results, instead of adding to them.", "--overwrite")] = (
        False
    )
    tensorboard: Annotated[Path | None, _sweep("Also write scalars under this log folder.", metavar="DIR")] = None
    wandb: Annotated[str | None, _sweep("Also log to this Weights & Biases project.", metavar="PROJECT")] = None
    lora: Annotated[Path | None, option("Adapters", "Evaluate with this LoRA adapter.", metavar="DIR")] = None

    def __post_init__(self) -> None:
        if self.lora is not None and not self.lora.is_dir():
            raise InvalidInputError(f"--lora {self.lora} is not a folder; give the one that the adapter was saved to.")
        checks.positive("--poll-seconds", self.poll_seconds, 86400)
        if self.patience_seconds is not None:
            checks.number("--patience-seconds", self.patience_seconds, 0)
        self.selection()

    def selection(self) -> Selection | None:
        if self.iterations is None:
            return Selection(everything=True) if self.watch else None
        return Selection.parse(self.iterations)


def evaluate(model: ModelFlags, tasks: TaskFlags, flags: SweepFlags) -> None:
    """Evaluate a checkpoint, or a whole training run."""
    if flags.selection() is not None:
        if model.iteration is not None:
            raise InvalidInputError("--iteration names one checkpoint; with --iterations or --watch, leave it out.")
        _check_is_run(Path(model.source).expanduser())
    if model.ranks_to_start:
        return model.run_ranks()

    from megaroll.controllers.lora import LoRARequest
    from megaroll.evaluation.sweep_model import SweepModel

    with ExitStack() as stack:
        stream = stack.enter_context(console.results_stream())
        shared = SweepModel(
            model.source,
            model.load,
            length_is_chosen=model.max_length is not None,
            timeout_seconds=model.timeout_seconds,
            lora=None if flags.lora is None else LoRARequest(str(flags.lora), 1, flags.lora),
        )
        if launch.rank() != 0:
            return shared.follow()
        stack.callback(shared.close)

        from megaroll.cli import eval_output

        sweep, figures = _assemble(model, tasks.read(), flags, shared, stack)
        stack.callback(sweep.publisher.flush)
        try:
            _run(sweep, model, flags)
        except KeyboardInterrupt:
            eval_output.print_tables(figures, stream)
            console.stderr.print("Interrupted. Repeat the command to go on from the last finished task.")
            raise
        _conclude(sweep, flags.selection() or Selection(everything=True))
        eval_output.print_tables(figures, stream)


def _check_is_run(folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidInputError(f"{folder} is not a folder; --iterations and --watch need a training run's.")


def _assemble(
    model: ModelFlags, tasks: list["Task"], flags: SweepFlags, shared: Any, stack: ExitStack
) -> tuple["Sweep", "Curves"]:
    from megaroll.cli import eval_output
    from megaroll.evaluation.publisher import Publisher
    from megaroll.evaluation.report import Report
    from megaroll.evaluation.scalars import Scalars
    from megaroll.evaluation.store import Store
    from megaroll.evaluation.sweep import Sweep
    from megaroll.evaluation.wandb_log import WandbLog

    settings = _model_settings(model, flags.lora)
    store = stack.enter_context(closing(Store(flags.output, settings, tasks, flags.overwrite)))
    report = Report(store)
    logs: list[Scalars | WandbLog] = []
    if flags.tensorboard is not None:
        logs.append(stack.enter_context(closing(Scalars.of(flags.tensorboard, flags.output))))
    if flags.wandb is not None:
        name = flags.output.resolve().name
        logs.append(stack.enter_context(closing(WandbLog(flags.wandb, name, flags.output, store.settings))))

    def publish() -> None:
        store.publish(report.html())
        for log in logs:
            log.update(store.ordered())

    def open_checkpoint(iteration: int | str | None) -> Any:
        return dataclasses.replace(model, iteration=None if iteration is None else str(iteration)).open_checkpoint()

    sweep = Sweep(
        source=model.source,
        tokenizer=model.tokenizer,
        tasks=tasks,
        store=store,
        model=shared,
        open_checkpoint=open_checkpoint,
        announce=partial(eval_output.progress, shared),
        publisher=Publisher(publish, len(store.records)),
    )
    return sweep, report.curves


def _model_settings(model: ModelFlags, lora: Path | None) -> dict[str, Any]:
    from megaroll.evaluation.sweep import files_stamp
    from megaroll.ops.backends import choose_device

    adapter = lora and f"{lora.resolve()} {files_stamp(lora)[:16]}"
    return model.shaping_settings() | {"device": choose_device(model.device).type, "lora": adapter}


def _run(sweep: "Sweep", model: ModelFlags, flags: SweepFlags) -> None:
    selection = flags.selection()
    if selection is None:
        sweep.run_one(parse_iteration(model.iteration))
    elif flags.watch:
        console.stderr.print(console.printable(f"Watching {model.source}; Ctrl-C stops."))
        sweep.watch(
            selection, flags.poll_seconds, math.inf if flags.patience_seconds is None else flags.patience_seconds
        )
    else:
        sweep.run(selection)


def _conclude(sweep: "Sweep", selection: Selection) -> None:
    store = sweep.store
    names = {task.name for task in sweep.tasks}
    if not any(name in names and iteration in selection for iteration, name in store.records):
        cause = next(iter(store.failures.values()), f"{sweep.source} has no finished iteration among those selected.")
        raise CheckpointError(f"No checkpoint could be evaluated. {cause}")
    sweep.publisher.write()
    left_out = f" Left out: iteration {', '.join(map(str, store.failures))}." if store.failures else ""
    console.stderr.print(console.printable(f"Wrote results.jsonl and report.html in {store.folder}.{left_out}"))
