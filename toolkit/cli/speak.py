"""`megaroll speak`."""

import dataclasses
import hashlib
import json
import logging
import os
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from megaroll.base import logs
from megaroll.base.errors import InvalidInputError, MegarollError
from megaroll.base.writing import replace_file, writing
from megaroll.cli import batch_job, console, image_fields, launch, speech_rows
from megaroll.cli.flags import ModelFlags, option
from megaroll.cli.progress import AudioMeter, Finished
from megaroll.cli.speech_rows import Line
from megaroll.cli.spool import Spool
from megaroll.controllers.speech.params import SpeechParams
from megaroll.results_file import ResultsFile

if TYPE_CHECKING:
    from megaroll.controllers.speech.request import SpeechRequest
    from megaroll.engines.speech.engine import SpeechEngine

logger = logging.getLogger(__name__)

RESULTS = "results.jsonl"
NOT_FOR_SPEECH = (  # of ModelFlags
    *("iteration", "processor_option", "softmax_over_padding", "ep", "speculation", "no_speculation"),
    *("max_loras", "max_cached_loras", "max_lora_rank", "max_lora_extra_vocab"),
)
_SUFFIXES = {".wav": "wav", ".flac": "flac", ".mp3": "mp3", ".opus": "opus", ".ogg": "opus"}
_AUDIO_FILE = re.compile(rf"(\d{{6,}})\.({'|'.join(_SUFFIXES.values())})")
_input = partial(option, "Input")
_output = partial(option, "Output")
_sampling = partial(option, "Sampling")


@dataclass(frozen=True, kw_only=True)
class TextFlags:
    text: Annotated[str | None, _input("The text to speak.", "--text", metavar="TEXT")] = None
    input: Annotated[
        Path | None, _input("A .txt, .jsonl, .json, .csv or .parquet file of texts.", "--input", "-i", metavar="FILE")
    ] = None
    encoding: Annotated[str | None, _input("The file's encoding. Default: UTF-8, or its byte order mark's.")] = None
    reference: Annotated[
        str | None, _input("A recording of the voice to clone, or its codes as .npy.", metavar="FILE")
    ] = None
    reference_text: Annotated[str | None, _input("The transcript of the recording.", metavar="TEXT")] = None

    def __post_init__(self) -> None:
        if (self.text is None) == (self.input is None):
            raise InvalidInputError("Give the texts in one way: --text TEXT or --input FILE.")
        if (self.reference is None) != (self.reference_text is None):
            raise InvalidInputError("--reference and --reference-text go together; give both, or neither.")

    def read(self) -> Iterable[Line]:
        from megaroll.controllers.speech import reading

        voice = None
        if self.reference is not None and self.reference_text is not None:
            voice = self.reference, self.reference_text
            if (audio := speech_rows.open_reference(*voice).audio) is not None:
                reading.samples_of(reading.fetch(audio))  # so that a bad recording is one error, not one a row
        if self.input is not None:
            return speech_rows.from_file(self.input, self.encoding, voice)
        return [speech_rows.from_text(self.text or "", voice)]


@dataclass(frozen=True, kw_only=True)
class AudioFlags:
    output: Annotated[Path, _output("The audio file; with --input, a folder.", "--output", "-o", metavar="PATH")]
    format: Annotated[
        Literal["wav", "flac", "mp3", "opus"] | None, _output("Default: by the file's suffix, or wav in a folder.")
    ] = None
    resume: Annotated[bool, _output("Complete the folder of a run that was stopped.", "--resume")] = False
    overwrite: Annotated[bool, _output("Replace an output that exists.", "--overwrite")] = False

    def __post_init__(self) -> None:
        batch_job.check_resume_flags(self.resume, self.overwrite)

    def check_file(self) -> None:
        path = self.output
        if self.resume:
            raise InvalidInputError("--resume completes a folder, so it needs --input.")
        if path.exists() and not path.is_file():
            raise InvalidInputError(f"{path} is not a regular file; name one, such as hello.wav.")
        if path.exists() and not self.overwrite:
            raise InvalidInputError(f"{path} exists; pass --overwrite to replace it.")
        if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
            raise InvalidInputError(f"Cannot write {path}: its folder is missing or read-only.")

    @property
    def file_format(self) -> str:
        audio_format = self.format or _SUFFIXES.get(self.output.suffix.lower())
        if audio_format is None:
            raise InvalidInputError(f"--output must end in one of {', '.join(_SUFFIXES)}; or name a --format.")
        return audio_format

    @property
    def folder_format(self) -> str:
        return self.format or "wav"

    def open_folder(self, settings: dict[str, Any]) -> ResultsFile:
        folder = self.output
        if folder.is_file() or (folder.suffix.lower() in _SUFFIXES and not folder.is_dir()):
            raise InvalidInputError(f"With --input, --output is a folder with a file for each text, not {folder}.")
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        resumes = self.resume and (folder / RESULTS).exists()
        if any(folder.iterdir()) and not (resumes or self.overwrite):
            raise InvalidInputError(f"{folder} is not empty; pass --resume to complete a run in it, or --overwrite.")
        return ResultsFile(folder / RESULTS, settings, resume=self.resume, overwrite=self.overwrite)


@dataclass(frozen=True, kw_only=True)
class SpeechFlags:
    """The fields of `SpeechParams`."""

    max_frames: Annotated[int, _sampling("Maximum audio frames per text, at 21.5 per second.")] = (
        SpeechParams.max_frames
    )
    seed: Annotated[int | None, _sampling("Equal texts and seeds give equal frames. Default: random.")] = None
    temperature: Annotated[float, _sampling("Sampling temperature; 0 is greedy until a token repeats.")] = (
        SpeechParams.temperature
    )
    top_k: Annotated[int, _sampling("Sample from the k most likely tokens; at most 30.")] = SpeechParams.top_k
    top_p: Annotated[float, _sampling("Sample from the most likely tokens whose probabilities sum to at most p.")] = (
        SpeechParams.top_p
    )
    repetition_penalty: Annotated[float, _sampling("Above 1, penalizes recent tokens.")] = (
        SpeechParams.repetition_penalty
    )
    ras_temperature: Annotated[
        float, _sampling("Repetition-aware sampling: the temperature after a repeated token.")
    ] = SpeechParams.ras_temperature
    ras_top_p: Annotated[float, _sampling("Repetition-aware sampling: the top-p after a repeated token.")] = (
        SpeechParams.ras_top_p
    )


def speak(model: ModelFlags, inputs: TextFlags, outputs: AudioFlags, sampling: SpeechFlags) -> None:
    """Turn text into speech, in the voice of a recording if one is given."""
    params = SpeechParams(**vars(sampling))

    def read() -> Iterable[Line]:
        from megaroll.controllers.speech.writing import Writer
        from megaroll.models.speech.codec import SAMPLE_RATE

        if inputs.input is None:
            outputs.check_file()
        audio_format = outputs.file_format if inputs.input is None else outputs.folder_format
        Writer(audio_format, SAMPLE_RATE)  # raises now if the format needs an extra that is not installed
        return inputs.read()

    def open_results(lines: Spool[Line]) -> ResultsFile | None:
        if model.open_checkpoint().architecture.speech is None:
            raise InvalidInputError(f"{model.source} is no speech model; use `megaroll generate` for it.")
        if inputs.input is None:
            return None
        return outputs.open_folder(_settings(model, sampling, lines) | {"format": outputs.folder_format})

    with batch_job.BatchJob(model, read, open_results) as job:
        if model.ranks_to_start:
            return job.run_ranks()
        plan = job.plan()
        engine = cast("SpeechEngine | None", job.load(plan))
        results = job.enter_context(closing(_speak_lines(engine, job.runnable(), params)))
        if launch.rank() != 0:
            return batch_job.drain(results)

        if job.file is None:
            with logs.silenced("megaroll.engines", below=logging.ERROR):  # its warning would only repeat our error
                (result,) = results
            return _write_one(result, outputs.output, outputs.file_format)
        had_run = job.file.path.exists()
        job.file.start(plan.chosen)
        if had_run:
            _remove_stale_audio(job.file)
        saved = _save_all(results, job, plan, outputs.output, outputs.folder_format)
        batch_job.write_results(saved, job.file, AudioMeter(plan.num_todo), plan)


def _settings(model: ModelFlags, sampling: SpeechFlags, lines: Spool[Line]) -> dict[str, Any]:
    """All that the audio depends on, which a resumed run must repeat."""
    return {
        **model.shaping_settings(),
        **dataclasses.asdict(sampling),
        "n": 1,
        "num_prompts": len(lines),
        "input": _digest(lines),
    }


def _digest(lines: Iterable[Line]) -> str:
    """A hash of the JSON text `[rows, digests of the recordings]`, which is fed to it a row at a time."""
    digest = hashlib.sha256(b"[[")
    recordings = set()
    for index, line in enumerate(lines):
        separator = ", " if index else ""
        digest.update((separator + json.dumps([line.place, line.row, line.voice])).encode())
        if line.voice:
            recordings.add(line.voice[0])
    recording_digests = [image_fields.digest(path) for path in sorted(recordings)]
    digest.update(f"], {json.dumps(recording_digests)}]".encode())
    return digest.hexdigest()


def _speak_lines(
    engine: "SpeechEngine | None", lines: Iterable[tuple[int, Line]], params: SpeechParams
) -> Generator["SpeechRequest", None, None]:
    if engine is None:
        return
    from megaroll.engines.frontend.window import NumberedPrompt
    from megaroll.engines.speech.engine import speak_as_finished
    from megaroll.engines.speech.intake import SpeechPrompt

    prompts = (NumberedPrompt(index, SpeechPrompt(line.text, line.reference), params) for index, line in lines)
    yield from speak_as_finished(engine, prompts)


def _remove_stale_audio(file: ResultsFile) -> None:
    """An earlier run's audio could be mistaken for that of a row which now fails, or which is no longer there."""
    for path in file.path.parent.iterdir():
        if (match := _AUDIO_FILE.fullmatch(path.name)) and int(match[1]) not in file.done:
            with writing(path):
                path.unlink()


def _save(result: "SpeechRequest", path: Path, audio_format: str) -> float:
    """Returns the audio's length in seconds."""
    from megaroll.controllers.speech.writing import Writer

    assert result.audio is not None
    replace_file(path.resolve(), [Writer(audio_format, result.sample_rate).write(result.audio, last=True)])
    return len(result.audio) / result.sample_rate


def _write_one(result: "SpeechRequest", path: Path, audio_format: str) -> None:
    if result.audio is None:
        raise MegarollError(result.error)
    seconds = _save(result, path, audio_format)
    if result.finish_reason == "length":
        logger.warning("The audio was cut off after %d frames; raise --max-frames or --max-length.", len(result.frames))
    console.stderr.print(console.printable(f"Wrote {seconds:.1f} s of audio to {path}."))


def _save_all(
    results: Iterable["SpeechRequest"],
    job: batch_job.BatchJob[Line],
    plan: batch_job.Plan,
    folder: Path,
    audio_format: str,
) -> Iterator[Finished]:
    """Yields each row only after its audio is saved, so that a resumed run can trust the row."""
    for index, line in job.malformed(plan):
        yield Finished([speech_rows.result_row(index, line)])
    for result in results:
        index = result.prompt_index
        line = job.in_flight.pop(index)
        if result.audio is None:
            yield Finished([speech_rows.result_row(index, line, result)])
            continue
        file_name = f"{index:06d}.{audio_format}"
        seconds = _save(result, folder / file_name, audio_format)
        yield Finished([speech_rows.result_row(index, line, result, file_name)], audio_seconds=seconds)
