"""SentencePiece, GPT-2 BPE and Megatron's tiktoken files as transformers tokenizers.

One kind of object then serves chat templates, detokenizing, grammars and export.
"""

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

_SPACE = "▁"
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")

# The two ways in which Megatron's TikTokenizer cuts text into words.
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _SYMBOLS, _BLANKS = r"\p{N}", r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_TIKTOKEN_WORDS = {
    "v1": [rf"{_LEAD}?+\p{{L}}+", _DIGIT, rf"{_SYMBOLS}+[\r\n]*", r"\s*[\r\n]", _BLANKS],
    "v2": [
        f"{_LEAD}?{_UPPER}*{_LOWER}+",
        f"{_LEAD}?{_UPPER}+{_LOWER}*",
        _DIGIT,
        rf"{_SYMBOLS}[\r\n/]*",
        r"\s*[\r\n]+",
        _BLANKS,
    ],
}
_TIKTOKEN_SPECIALS = ("<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>")
_TIKTOKEN_VOCAB_SIZE = 2**17


def from_tokenizer_json(content: Mapping[str, Any]) -> Any:
    core = Tokenizer.from_str(json.dumps(content))
    return _wrap(core, eos_token=next((token for token in _END_TOKENS if core.token_to_id(token) is not None), None))


def from_gpt2(vocab: dict[str, int], merges: str) -> Any:
    pairs = [line.split() for line in merges.splitlines() if line.strip() and not line.startswith("#version")]
    if not pairs:
        raise ValueError("its merges file is empty")
    core = Tokenizer(models.BPE(vocab, [(left, right) for left, right in pairs]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return _wrap(core, eos_token="<|endoftext|>")


def from_tiktoken(
    entries: Sequence[Mapping[str, Any]], pattern: str, specials: Sequence[str], count: int, vocab_size: int | None
) -> Any:
    """The first `count` ids are special tokens, and the file's ranks follow."""
    specials = list(specials or _TIKTOKEN_SPECIALS)
    specials += [f"<SPECIAL_{index}>" for index in range(len(specials), count)]
    kept = entries[: (vocab_size or _TIKTOKEN_VOCAB_SIZE) - count]
    core = tiktoken_bpe([entry["token_bytes"] for entry in kept], _TIKTOKEN_WORDS[pattern], specials)
    core.add_special_tokens(specials)
    return _wrap(core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def tiktoken_bpe(ranked: Sequence[str], words: Sequence[str], first: Sequence[str] = ()) -> Tokenizer:
    """From tokens in base64, whose ids follow those of `first`, and the patterns that cut text into words."""
    letters = _byte_letters()
    pieces = ["".join(letters[byte] for byte in base64.b64decode(token)) for token in ranked]
    vocab = {piece: index for index, piece in enumerate([*first, *pieces])}
    core = Tokenizer(models.BPE(vocab, _merges(pieces), ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join(words)), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    return core


def from_sentencepiece(data: bytes, *, add_bos: bool) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]  # made at import
    core = Tokenizer(_sentencepiece_model(proto))
    core.normalizer = _sentencepiece_normalizer(proto.normalizer_spec)
    if whole := sorted(_pieces(proto, "USER_DEFINED"), key=len, reverse=True):
        escaped = ("".join(rf"\x{{{ord(letter):x}}}" for letter in piece) for piece in whole)
        core.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    strip = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    core.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip])
    core.add_special_tokens([AddedToken(piece, normalized=False) for piece in _pieces(proto, "CONTROL")])
    ids = {name: getattr(proto.trainer_spec, f"{name}_id") for name in ("bos", "eos", "unk", "pad")}
    roles = {f"{name}_token": proto.pieces[index].piece for name, index in ids.items() if index >= 0}
    if add_bos and (bos := roles.get("bos_token")):
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, ids["bos"])])
    return _wrap(core, **roles)


def _sentencepiece_model(proto: Any) -> Any:
    trainer = proto.trainer_spec
    if trainer.treat_whitespace_as_suffix or trainer.model_type not in (trainer.UNIGRAM, trainer.BPE):
        raise ValueError("only unigram and BPE SentencePiece models with leading spaces are supported")
    if trainer.model_type == trainer.UNIGRAM:
        # Text that spells a byte's name, like <0x41>, is ordinary text, so the name must lose to any other cut.
        scores = [(piece.piece, -1e4 if piece.type == piece.BYTE else piece.score) for piece in proto.pieces]
        return models.Unigram(scores, trainer.unk_id, trainer.byte_fallback)
    ranked = sorted((piece for piece in proto.pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
    return models.BPE(
        {piece.piece: index for index, piece in enumerate(proto.pieces)},
        _merges([piece.piece for piece in ranked]),
        unk_token=proto.pieces[trainer.unk_id].piece,
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=bool(_pieces(proto, "USER_DEFINED")),  # no merge leads to those
    )


def _sentencepiece_normalizer(spec: Any) -> Any:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])


def _pieces(proto: Any, kind: str) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type == getattr(piece, kind)]


def _merges(ranked: Sequence[str]) -> list[tuple[str, str]]:
    """Both formats join whichever neighbours make the best piece, so every cut of a piece is a merge."""
    known = set(ranked)
    cuts = ((piece[:cut], piece[cut:]) for piece in ranked for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in known and right in known]


def _byte_letters() -> list[str]:
    """The printable letter that stands for each byte in a byte-level vocabulary."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    return [chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)]


def _wrap(core: Tokenizer, **roles: str | None) -> Any:
    return PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=False, **roles)
