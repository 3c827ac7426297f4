"""The tokenizer of Kimi K2 and Moonlight: tiktoken's ranks, and what the code beside them does with those.

That code is recognized by its name and never run. transformers' own converter has another pattern.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast

from megaroll.checkpoints.files import read_json
from megaroll.checkpoints.tokenizer_formats import tiktoken_bpe

_CLASSES = re.compile(r"\btokenization_(kimi|moonshot)\.TikTokenTokenizer\b")
_NUM_RESERVED = 256  # the ids after the ranks
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = [
    r"\p{Han}+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]
_ROLES = {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": None, "unk_token": None}
_TOOLS_AS_JSON = re.compile(r"(\btools\s*\|\s*tojson\b)(?:\(([^{}]*)\))?(?=\s*-?\}\})")


def load(ranks_file: Path) -> Any:
    """Raises ValueError for a file of any other tokenizer, since only its code has the pattern."""
    folder = ranks_file.parent
    config = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
    if not _CLASSES.search(str(config.get("auto_map"))):
        raise ValueError("tiktoken.model is read only beside the tokenizer_config.json of Kimi K2 or Moonlight")
    lines = [line.split() for line in ranks_file.read_text("ascii").splitlines() if line.strip()]
    ranked = {int(rank): token for token, rank in lines}
    if len(lines) < 256 or ranked.keys() != set(range(len(lines))):
        raise ValueError("its ranks are too few, or have gaps")
    core = tiktoken_bpe([ranked[rank] for rank in range(len(ranked))], _WORDS)
    added = _added_tokens(config, len(ranked))
    core.add_tokens(list(added.values()))
    if moved := [token.content for index, token in added.items() if core.token_to_id(token.content) != index]:
        raise ValueError(f"{moved[0]} cannot have the id that added_tokens_decoder gives it")
    roles = {role: _content(config.get(role)) or default for role, default in _ROLES.items()}
    if unknown := [token for token in roles.values() if token and core.token_to_id(token) is None]:
        raise ValueError(f"added_tokens_decoder lacks {unknown[0]}")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=False, **roles)
    tokenizer.chat_template = _chat_template(folder, config)
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _added_tokens(config: Mapping[str, Any], first: int) -> dict[int, AddedToken]:
    """By id, in that order."""
    tokens = {index: {"content": f"<|reserved_token_{index}|>"} for index in range(first, first + _NUM_RESERVED)}
    tokens |= {int(index): token for index, token in config["added_tokens_decoder"].items()}
    return {
        index: AddedToken(token["content"], special=bool(token.get("special")), normalized=False)
        for index, token in sorted(tokens.items())
    }


def _content(token: Any) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _chat_template(folder: Path, config: Mapping[str, Any]) -> str | None:
    """Kimi's code sorts the keys of the tools before it renders them. In the template, that survives a `convert`."""
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else config.get("chat_template")

    def with_sorted_keys(found: re.Match[str]) -> str:
        arguments = found[2] or ""
        if "sort_keys" in arguments:
            return found[0]
        return f"{found[1]}({arguments}{', ' if arguments else ''}sort_keys=True)"

    return template and _TOOLS_AS_JSON.sub(with_sorted_keys, template)
