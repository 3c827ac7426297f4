"""A replica's leader under a server. Between the rounds of its call it reads its messages, and sends the outputs."""

import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.details import MAX_KEPT_TOKENS, Allowance, Detail, DetailOptions, Details
from megaroll.controllers.request import Decoding, Request
from megaroll.controllers.structures import JsonSchema
from megaroll.engines.frontend.intake import RequestGroup
from megaroll.engines.frontend.outputs import Cursor, Delta
from megaroll.engines.scheduling.scheduler import Load
from megaroll.engines.text import TextEngine
from megaroll.server.messages import Abort, Command, FinishStats, FromRank, Job, Outputs, Prepared, ToRank, WakeUp
from megaroll.server.output_stream import status_for
from megaroll.server.ranks import STOP, Rank, failure_of
from megaroll.server.schema_checks import SchemaChecks

logger = logging.getLogger(__name__)

_PREPARING_THREADS = 4  # so that one slow image or grammar holds up no other request
MAX_PROMPT_SCORES = 1 << 23  # a prompt is scored once, but the response repeats its scores for each sample


@dataclass(eq=False)
class _OpenJob:
    job: Job
    arrival_time: float
    groups: list[RequestGroup] = field(default_factory=list)
    schema_checks: SchemaChecks | None = None
    num_unfinished: int = 0  # of the samples that have started
    aborted: bool = False
    failure_is_logged: bool = False


@dataclass(slots=True)
class _Sample:
    owner: _OpenJob
    cursor: Cursor
    decoding: Decoding  # which the request drops when it finishes
    first_token_time: float | None = None


class Leader(Rank):
    """Replicas step independently, unless they share experts. Then rank 0 of their EP group starts each round."""

    def __init__(self, engine: TextEngine, report: Callable[[FromRank], None]) -> None:
        super().__init__(engine, report)
        self._scheduler = engine.scheduler
        self._ranks = self._core.ranks
        self._ep_leaders = self._ranks.ep_leaders
        self._starts_rounds = self._ranks.me == self._ep_leaders[0]
        self._call = self._core.new_server_call()
        self._preparing = ThreadPoolExecutor(_PREPARING_THREADS, "megaroll-prepare")
        self._jobs: dict[int, _OpenJob] = {}
        self._deferred: dict[int, _OpenJob] = {}  # the jobs that arrived during a pause
        self._pause_mode: str | None = None
        self._samples: dict[int, _Sample] = {}  # by request id
        self._awaiting_first_token: set[int] = set()  # request ids
        self._load = Load()

    def post(self, message: ToRank | _OpenJob | Exception) -> None:
        if isinstance(message, Job):
            opened = self._jobs[message.id] = _OpenJob(message, time.monotonic())
            self._preparing.submit(self._prepare, opened)
            return
        self._inbox.put(message)
        if not self._starts_rounds:
            self._report(WakeUp(self._ep_leaders[0]))

    def run(self) -> None:
        try:
            for outputs in self._call.rounds(seconds=0, keep_going=self._handle_messages):
                self._send_outputs(outputs)
        finally:
            self._preparing.shutdown(wait=False, cancel_futures=True)
        self._preparing.shutdown()  # here the watchdog bounds the wait, and at Python's exit nothing would

    def _prepare(self, opened: _OpenJob) -> None:
        """Tokenize, decode images and compile grammars, away from the steps and the event loop."""
        job = opened.job
        try:
            opened.groups = self._requests_of(job)
        except Exception as error:
            del self._jobs[job.id]
            self._report(Prepared(job.id, failure_of(error)))
        else:
            self._report(Prepared(job.id, None))
            self.post(opened)

    def _requests_of(self, job: Job) -> list[RequestGroup]:
        """One prompt at a time, so that a bad one is refused before the others are tokenized."""
        generation = job.generation
        params = generation.params
        intake = self._core.intake
        seeds = intake.new_seeds(job.prompt_indexes)
        groups = []
        num_scores = 0
        allowance = Allowance(MAX_KEPT_TOKENS // generation.num_parts)
        for prompt, index, seed in zip(generation.prompts, job.prompt_indexes, seeds, strict=True):
            if generation.generates:
                samples = intake.for_generating(prompt, params, index, seed, generation.streamed, generation.settings)
            else:
                samples = intake.for_scoring(prompt, [], params, index, generation.settings)
            if error := samples[0].error:
                raise InvalidInputError(f"Prompt {index}: {error}" if index else error)
            if getattr(params, "prompt_logprobs", False):
                num_scores += len(samples) * len(samples[0].prompt_tokens) * (1 + generation.top_logprobs)
            if (options := generation.details) is not None:
                num_scores += len(samples) * _num_chosen_scores(options, samples[0], generation.generates)
                of_prompt: dict[int, Detail] = {}
                for request in samples:
                    request.decoding.details = Details(options, allowance, of_prompt)
            for request in samples:
                request.decoding.scores_raw = generation.scores_raw
            if num_scores * generation.num_parts > MAX_PROMPT_SCORES:
                raise InvalidInputError(
                    f"The answer would hold over {MAX_PROMPT_SCORES:,} log-probabilities of prompts; "
                    "ask for fewer prompts, samples or likeliest tokens."
                )
            if generation.cache_salt:
                salt = hashlib.sha256(f"salt {generation.cache_salt}".encode()).digest()
                for request in samples:
                    request.decoding.salts.append((0, salt))
            groups.append(samples)
        return groups

    def _handle_messages(self) -> bool:
        """Before each round. It blocks while there is nothing to do, and returns False once told to stop."""
        commands = self._read_inbox(wait=self._call.is_idle) if self._starts_rounds else []
        # Replicas that share experts must run a command in the same round, so they all get it from their rank 0.
        commands = self._ranks.exchange(self._ep_leaders, commands)[0]
        if not self._starts_rounds:
            self._read_inbox(wait=False)
        for command in commands:
            self._run_command(command)
            if command.name == STOP:
                return False
        return True

    def _read_inbox(self, wait: bool) -> list[Command]:
        """Start and abort jobs at once, and return the commands."""
        commands = []
        for _ in range(max(self._inbox.qsize(), wait)):
            match message := self._inbox.get():
                case Exception():
                    raise message
                case Command():
                    commands.append(message)
                case Abort() if (opened := self._jobs.get(message.id)) is not None:
                    self._abort(opened)
                case _OpenJob() if self._pause_mode and not message.aborted:
                    self._deferred[message.job.id] = message
                case _OpenJob():
                    self._start(message)
        return commands

    def _run_command(self, command: Command) -> None:
        self._send_outputs(self._call.release_followers())
        if command.name == "pause":
            self._pause_mode = command.arguments["mode"]
        elif command.name == "resume":
            self._pause_mode = None
            for job_id in list(self._deferred):
                self._start(self._deferred.pop(job_id))
        reply = self._execute(command)
        self._call.paused = self._pause_mode == "keep" or not reply.state.ready
        self._report(reply._replace(has_work=self._call.has_work))

    def _start(self, opened: _OpenJob) -> None:
        samples_per_prompt = opened.job.generation.samples_per_prompt
        if isinstance(structure := getattr(opened.job.generation.params, "structured_output", None), JsonSchema):
            opened.schema_checks = SchemaChecks(structure)
        for samples, prompt_index in zip(opened.groups, opened.job.prompt_indexes, strict=True):
            for index, request in enumerate(samples, prompt_index * samples_per_prompt):
                if (guide := request.decoding.guide) is not None:
                    guide.defers_check = opened.schema_checks is not None
                self._samples[request.request_id] = _Sample(opened, Cursor(request, index), request.decoding)
                self._awaiting_first_token.add(request.request_id)
            opened.num_unfinished += len(samples)
            self._call.add(samples)
        if opened.aborted:
            self._abort(opened)

    def _abort(self, opened: _OpenJob) -> None:
        """A job that has not started is started first, so that its samples finish like any other."""
        opened.aborted = True
        if self._deferred.pop(opened.job.id, None):
            self._start(opened)
        elif opened.num_unfinished:
            for samples in opened.groups:
                for request in reversed(samples):  # forks first, so that none takes its parent's place in vain
                    self._scheduler.abort_request(request.request_id)

    def _send_outputs(self, outputs: list[Request]) -> None:
        now = time.monotonic()
        if self._awaiting_first_token:
            self._note_first_tokens(now)
        load = self._scheduler.load()
        if self._deferred:
            num_deferred = sum(len(samples) for opened in self._deferred.values() for samples in opened.groups)
            load = load._replace(waiting=load.waiting + num_deferred)
        if outputs or load != self._load:
            self._load = load
            deltas = []
            for request in outputs:
                sample = self._samples[request.request_id]
                output = self._output_of(request, now)
                if (guide := sample.decoding.guide) is not None and (text := guide.unchecked_text) is not None:
                    self._send_once_checked(sample.owner, text, output)
                else:
                    deltas.append(output)
            self._report(Outputs(load, deltas))

    def _send_once_checked(self, owner: _OpenJob, text: str, output: tuple[int, Delta, FinishStats | None]) -> None:
        assert owner.schema_checks is not None
        _, last_delta, _ = output
        owner.schema_checks.submit(text, last_delta, lambda: self._report(Outputs(None, [output])))

    def _note_first_tokens(self, now: float) -> None:
        """A sample that is not streamed has no output until its end, so its first token has to be looked for."""
        for request_id, request in self._scheduler.active_request_pool.items():
            if request_id in self._awaiting_first_token and request.generated_tokens:
                self._samples[request_id].first_token_time = now
                self._awaiting_first_token.remove(request_id)

    def _output_of(self, request: Request, now: float) -> tuple[int, Delta, FinishStats | None]:
        sample = self._samples[request.request_id]
        owner = sample.owner
        delta = sample.cursor.advance()
        details = sample.decoding.details
        if details is not None and delta.prompt is not None:
            delta.prompt = delta.prompt._replace(details=dict(details.prompt))
        if delta.finish is None:
            return owner.job.id, delta, None
        if details is not None and details.options.of_generated():
            delta.finish = delta.finish._replace(details=details.generated)
        if delta.finish.reason == "stop" and request.generated_tokens:
            delta.finish = delta.finish._replace(matched=_matched_stop(sample.decoding, request.generated_tokens[-1]))
        failure = delta.finish.failure
        if failure is not None and status_for(failure) == 500 and not owner.failure_is_logged:
            owner.failure_is_logged = True
            logger.error("A request failed at weight version %s: %s", self._state.weight_version, failure.message)
        if delta.finish.reason == "stop" and not owner.job.generation.generates:
            delta.finish = delta.finish._replace(reason="length")  # the client asked for 0 tokens, and got them all
        del self._samples[request.request_id]
        self._awaiting_first_token.discard(request.request_id)
        owner.num_unfinished -= 1
        if not owner.num_unfinished:
            del self._jobs[owner.job.id]
        first_token_time = sample.first_token_time or now
        stats = FinishStats(self._state.weight_version, first_token_time - owner.arrival_time, now - first_token_time)
        return owner.job.id, delta, stats


def _num_chosen_scores(options: DetailOptions, request: Request, generates: bool) -> int:
    """The most that a sample can have, of the tokens that the client has chosen."""
    in_prompt = range(options.prompt_start, len(request.prompt_tokens))
    num_generated = request.decoding.max_tokens if generates else 0
    return sum(len(options.tokens_at(position)) for position in in_prompt) + num_generated * len(options.tokens)


def _matched_stop(decoding: Decoding, last_token: int) -> str | int | None:
    """None if the sample's structure ended it."""
    if last_token in decoding.stop_tokens:
        return last_token
    return None if decoding.detokenizer is None else decoding.detokenizer.stop_string
