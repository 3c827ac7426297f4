"""Finding and loading a checkpoint's tokenizer. No code that comes with one is run."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from megaroll.base import collector
from megaroll.base.errors import CheckpointError, InvalidInputError, UnsupportedError, one_line
from megaroll.checkpoints import hub
from megaroll.checkpoints.files import read_json

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")  # any of these is a tokenizer
MAX_TOKEN_ID = 9_999_999
_LONG_NUMBER = re.compile(rb":\s*\d{8}")  # quicker to look for than to parse a large vocabulary
_UNSUPPORTED_TYPES = ("BertWordPieceLowerCase", "BertWordPieceCase", "NullMultimodalTokenizer")


@dataclass(frozen=True)
class NullTokenizer:
    """Megatron's stand-in for a tokenizer: the text is the token ids, with spaces between them."""

    vocab_size: int
    eod: int

    def tokenize(self, text: str) -> list[int]:
        try:
            return [int(word) for word in text.split()]
        except ValueError:
            raise InvalidInputError(
                f"This checkpoint has Megatron's NullTokenizer, so a prompt is token ids such as '5 17 3', "
                f"not {text!r:.60}; to use text, name a tokenizer with --tokenizer."
            ) from None

    def detokenize(self, tokens: Iterable[int]) -> str:
        return " ".join(map(str, tokens))


@dataclass(frozen=True, kw_only=True)
class TokenizerSource:
    """Where a tokenizer may be, and the training settings that its files do not hold."""

    places: tuple[Path | str, ...] = ()  # files, folders and hub names (the strings), best first
    null: NullTokenizer | None = None
    kind: str | None = None  # Megatron's tokenizer_type
    merge_files: tuple[Path, ...] = ()
    special_tokens: tuple[str, ...] = ()
    chat_template: str | None = None
    reads_config: bool = True  # transformers warns of a config.json whose model it does not know
    add_bos: bool = False  # SentencePiece
    vocab_size: int | None = None  # tiktoken, like the next two
    num_special_tokens: int = 1000
    pattern: str = "v2"

    def load(self) -> Any:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def at(self, name_or_path: str | PathLike[str]) -> "TokenizerSource":
        """The same settings, for a tokenizer that the user has found."""
        place = str(name_or_path) if hub.is_hub_name(name_or_path) else Path(name_or_path).expanduser()
        return replace(self, places=(place,), null=None, kind=None)

    @cached_property
    def _outcome(self) -> Any:
        """Failure is kept too, so that a hub out of reach is waited for only once."""
        try:
            return self.null or self._find()
        except (CheckpointError, UnsupportedError) as error:
            return error

    def _find(self) -> Any:
        if self.kind in _UNSUPPORTED_TYPES:
            raise UnsupportedError(f"tokenizer_type {self.kind} is not supported; name another with --tokenizer.")
        for place in self.places:
            path = _from_hub(place) if isinstance(place, str) else place
            if holds_tokenizer(path):
                try:
                    return self._open(path)
                except (KeyboardInterrupt, SystemExit):
                    raise
                except BaseException as error:  # the parsers raise many kinds, and Rust's panics are no Exception
                    raise CheckpointError(
                        f"Cannot load the tokenizer at {place} ({one_line(error)}); name another with --tokenizer."
                    ) from error
        where = f"at {' or '.join(map(str, self.places[:2]))}" if self.places else "in the checkpoint"
        raise CheckpointError(f"There is no tokenizer {where}; name one with --tokenizer.")

    @collector.paused()  # it may be the first to import transformers
    def _open(self, path: Path) -> Any:
        from transformers import AutoTokenizer, PreTrainedConfig

        folder = path if path.is_dir() else path.parent
        described = any((folder / name).exists() for name in ("tokenizer_config.json", "config.json"))
        for file in (folder / "tokenizer.json", folder / "vocab.json") if path.is_dir() else (path,):
            _check_ids(file)
        file = next(path / name for name in _FILES if (path / name).exists()) if path.is_dir() else path
        if file.name == "tiktoken.model":  # transformers would cut the text with Llama 3's pattern
            from megaroll.checkpoints import kimi_tokenizer

            tokenizer = kimi_tokenizer.load(file)
        elif described and (path.is_dir() or path.name == "tokenizer.json"):
            config = None if self.reads_config else PreTrainedConfig()
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, config=config)
        else:
            tokenizer = self._convert(file)
        if self.special_tokens:
            tokenizer.add_tokens(list(self.special_tokens), special_tokens=True)
        if self.chat_template:
            tokenizer.chat_template = self.chat_template
        tokenizer.encode("a")  # transformers looks at some settings only now
        return tokenizer

    def _convert(self, file: Path) -> Any:
        """Go by the content: Megatron saves a tiktoken vocabulary as tokenizer.json, for one."""
        from megaroll.checkpoints import tokenizer_formats as formats

        data = file.read_bytes()
        try:
            content = json.loads(data)
        except ValueError:
            if file.suffix == ".json":
                raise
            return formats.from_sentencepiece(data, add_bos=self.add_bos)
        if isinstance(content, list):
            count = self.num_special_tokens
            return formats.from_tiktoken(content, self.pattern, self.special_tokens, count, self.vocab_size)
        if isinstance(content.get("model"), dict):
            return formats.from_tokenizer_json(content)
        beside = (file.with_name("merges.txt"), file.with_name(file.name.replace("vocab.json", "merges.txt")))
        for merges in (*beside, *self.merge_files):
            if merges != file and merges.is_file():
                return formats.from_gpt2(content, merges.read_text(encoding="utf-8-sig"))
        raise FileNotFoundError("its merges.txt is missing")


def _check_ids(file: Path) -> None:
    """`tokenizers` lists every id that a vocabulary skips, and aborts the process when memory runs out."""
    if file.suffix != ".json" or not file.is_file() or not _LONG_NUMBER.search(data := file.read_bytes()):
        return
    content = json.loads(data)
    vocab = content["model"].get("vocab") if "model" in content and isinstance(content["model"], dict) else content
    if isinstance(vocab, dict) and max(vocab.values(), default=0) > MAX_TOKEN_ID:
        raise ValueError(f"it has a token id over {MAX_TOKEN_ID:,}")


def load_tokenizer(name_or_path: str | PathLike[str]) -> Any:
    """A transformers tokenizer from a hub name, a folder, or a SentencePiece, GPT-2 or tiktoken file."""
    return TokenizerSource().at(name_or_path).load()


def listed_end_tokens(tokenizer: Any) -> list[int]:
    """Those of the generation config beside the tokenizer. Chat models often end a turn with one that is not EOS."""
    folder = getattr(tokenizer, "name_or_path", None) or getattr(tokenizer, "path", None)
    if not isinstance(folder, str | Path) or not (path := Path(folder, "generation_config.json")).is_file():
        return []
    return named_tokens(read_json(path).get("eos_token_id"))


def named_tokens(*settings: object) -> list[int]:
    """The ids in settings like `eos_token_id`: each is an id, a list of them, or some way of saying there is none."""
    tokens = (token for setting in settings for token in (setting if isinstance(setting, list) else [setting]))
    return [token for token in tokens if isinstance(token, int) and token >= 0]


def megatron_tokenizer(settings: Mapping[str, Any], folder: Path) -> TokenizerSource:
    """The tokenizer that Megatron's settings name, for the iteration in `folder`."""
    kind, vocab_size = settings.get("tokenizer_type"), settings.get("vocab_size")
    recent = "null_tokenizer_eod_id" in settings  # before that argument, the EOD came on top of vocab_size
    if kind == "NullTokenizer" and vocab_size:
        size, eod = vocab_size if recent else vocab_size + 1, settings.get("null_tokenizer_eod_id")
        return TokenizerSource(null=NullTokenizer(size, size - 1 if eod is None else eod), kind=kind)
    given = settings.get("vocab_file" if kind == "GPT2BPETokenizer" else "tokenizer_model")
    places: list[Path | str] = [folder / "tokenizer", *_moved_paths(given, folder)]
    if kind in ("HuggingFaceTokenizer", "SFTTokenizer", "MultimodalTokenizer") and hub.is_hub_name(given):
        places.append(str(given))
    special = (settings.get(f"{prefix}special_tokens") for prefix in ("", "tokenizer_", "tiktoken_"))
    return TokenizerSource(
        places=tuple(places),
        kind=kind,
        merge_files=tuple(_moved_paths(settings.get("merge_file"), folder)),
        special_tokens=tuple(next(filter(None, special), ())),
        chat_template=settings.get("chat_template"),
        add_bos=kind == "Llama2Tokenizer" and settings.get("legacy_tokenizer", not recent),
        vocab_size=vocab_size,
        num_special_tokens=settings.get("tiktoken_num_special_tokens") or 1000,
        pattern=settings.get("tiktoken_pattern") or "v2",
    )


def _moved_paths(given: object, folder: Path) -> Sequence[Path]:
    """A path from the training machine, then where it may be now that the run was started or copied elsewhere."""
    if not isinstance(given, str) or not given:
        return []
    path, near = Path(given), [folder, *folder.absolute().parents[:3]]
    return list(dict.fromkeys([path, *(root / path for root in near), *(root / path.name for root in near[:3])]))


def _from_hub(name: str) -> Path:
    folder = hub.cached(name, hub.TOKENIZER_FILES)
    if folder and holds_tokenizer(folder):
        return folder
    # By the config's model_type, transformers corrects the class that DeepSeek's and MiniMax's tokenizers name.
    return hub.download(name, [*hub.TOKENIZER_FILES, *hub.CONFIG_FILES])


def holds_tokenizer(path: Path) -> bool:
    try:
        return path.is_file() or any((path / name).is_file() for name in _FILES)
    except OSError:  # such as the home folder of whoever trained the model
        return False
