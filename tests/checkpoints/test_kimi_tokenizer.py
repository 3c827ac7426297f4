"""The tokenizer of Kimi K2 and Moonlight, against tiktoken as their code sets it up."""

import base64
import json
import random
import shutil

import pytest
import tiktoken
import transformers

import megaroll
from megaroll import SamplingParams
from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.tokenizers import listed_end_tokens, load_tokenizer

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LETTERS = [*"aAsT'12 \n\r\t.東のé\u0301々\xa0", "ll", "🙂"]
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 11: "<|tool_call_begin|>", 254: "[UNK]", 255: "[PAD]"}
TEMPLATE = "{{ tools | tojson(separators=(',', ':')) }}{{ tools|tojson }}{{ messages[0].content }}<|im_end|>"


def save(folder, pieces=(), code="tokenization_kimi", **changes):
    """Returns tiktoken's encoding of the same files."""
    ranks = {
        piece: rank for rank, piece in enumerate(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces]))
    }
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    first = len(ranks)
    config = {
        "added_tokens_decoder": {first + at: {"content": name, "special": at != 11} for at, name in NAMED.items()},
        "auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        **{f"{role}_token": f"[{role.upper()}]" for role in ("bos", "eos", "unk", "pad")},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    (folder / f"{code}.py").write_text("raise SystemExit('this must never run')")
    special = {NAMED.get(at, f"<|reserved_token_{first + at}|>"): first + at for at in range(256)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def test_it_cuts_and_joins_text_as_tiktoken_does(tmp_path):
    # Every pair of letters is a token, so a cut between words that is missing or wrong changes the ids.
    rng = random.Random(0)
    pairs = [(left + right).encode() for left in LETTERS for right in LETTERS]
    pieces = [letter.encode()[:size] for letter in LETTERS for size in (2, 3, 4)] + rng.sample(pairs, len(pairs))
    theirs = save(tmp_path, [*pieces, b"121", b"1212", b"'ll"], code="tokenization_moonshot", chat_template="hello")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    ours = load_tokenizer(tmp_path)
    words = [*LETTERS * 9, *NAMED.values(), f"<|reserved_token_{theirs.n_vocab - 3}|>"]
    for text in ("".join(rng.choices(words, k=30)) for _ in range(200)):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert len(ours) == theirs.n_vocab and ours.eos_token_id == theirs.encode_single_token("[EOS]")
    assert (
        ours.decode(ours.encode("<|tool_call_begin|>a<|im_end|>"), skip_special_tokens=True) == "<|tool_call_begin|>a"
    )
    assert ours.chat_template == "hello" and listed_end_tokens(ours) == [7]


@pytest.mark.heavy
def test_a_folder_chats_and_converts(tiny, tmp_path):
    folder = shutil.copytree(
        tiny("kimi_k2", vocab_size=512), tmp_path / "kimi", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja")
    )
    theirs = save(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    messages, tools = [{"role": "user", "content": "東京 don't"}], [{"type": "function", "function": {"name": "f"}}]
    text = '[{"function":{"name":"f"},"type":"function"}][{"function": {"name": "f"}, "type": "function"}]'
    expected = theirs.encode(f"{text}東京 don't<|im_end|>", allowed_special="all")
    run = convert(folder, tmp_path / "run", to="megatron")
    for source in (folder, run):
        with megaroll.load(source, device="cpu", kv_cache_tokens=512) as engine:
            (result,) = engine.generate([messages], sampling_params=SamplingParams(max_tokens=1), tools=tools)
            assert result.prompt_tokens == expected
    exported = transformers.AutoTokenizer.from_pretrained(convert(run, tmp_path / "hf", to="hf"))
    assert exported.apply_chat_template(messages, tools=tools)["input_ids"] == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"code": "tokenization_other"}, "Kimi K2 or Moonlight"),
        ({"added_tokens_decoder": {600: {"content": "[EOS]"}}}, r"\[EOS\] cannot have the id"),
        ({"eos_token": "</s>"}, "lacks </s>"),
    ],
)
def test_what_would_give_other_ids_is_refused(tmp_path, changes, cause):
    save(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=cause):
        load_tokenizer(tmp_path)
