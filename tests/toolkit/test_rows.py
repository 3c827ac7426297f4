import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megaroll import rows
from megaroll.base.errors import InvalidInputError
from megaroll.cli.prompts import from_file
from megaroll.results_file import json_line

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")

    def read(suffix, content, chat=False, **options):
        path = folder / f"prompts{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(from_file(path, chat=chat, **options))

    return read


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".txt", "Café, please\nSky\n"),
        (".TXT", "\ufeff\r\nCafé, please\r\n  \r\nSky"),
        (".txt", "Café, please\rSky\r\x1a"),
        (".txt", "Café, please\nSky\n".encode("utf-16")),
        (".csv", 'id,prompt\n1,"Café, please"\n,\n2,Sky\n'),
        (".csv", "sep=;\r\nMy prompts;\r\n\r\nID; Prompt ;\r\n1;Café, please;\r\n2;Sky;\r\n"),
        (".csv", 'id, prompt\n1, "Café, please"\nid, prompt\n2, Sky\n'),
        (".csv", "prompt\nCafé, please\nSky\n"),
        (".csv", "```csv\nprompt\nCafé, please\nSky\n```\n"),
        (".tsv", "prompt\tid\nCafé, please\t1\nSky\n"),
        (".jsonl", '{"prompt": "Café, please", "score": NaN}\n\n\ufeff{"Prompt": "Sky", "messages": null},\n'),
        (".jsonl", '"Café, please"\n"Sky"\n'),
        (".jsonl", '[\n{"prompt": "Café, please"},\n{"prompt": "Sky"}\n]'),
        (".json", '["Café, please", {"prompt": "Sky"}]'),
        (".json", '{"name": "mine", "data": [{"prompt": "Café, please"}, {"prompt": "Sky"}]}'),
        (".json", '{"prompt": "Café, please"}\n{"prompt": "Sky"}\n'),
    ],
)
def test_saved_forms_read_like_the_clean_one(read, suffix, content):
    assert [prompt.value for prompt in read(suffix, content)] == ["Café, please", "Sky"]


def test_kinds_of_prompt(read):
    hello = [{"role": "user", "content": "Hi"}]
    lines = [{"prompt": "Hi"}, {"messages": hello}, {"prompt": hello}, {"prompt_tokens": [1, 2.0, "3"]}, [4, 5]]
    values = [prompt.value for prompt in read(".jsonl", "\n".join(map(json.dumps, lines)), chat=True)]
    assert values == [hello, hello, hello, [1, 2, 3], [4, 5]]

    table = 'Prompt Tokens,messages\n"[1, 2]",\n3 4,\n,"[{""role"": ""user"", ""content"": ""Hi""}]"\n'
    assert [prompt.value for prompt in read(".csv", table)] == [[1, 2], [3, 4], hello]


def test_another_field_and_encoding(read):
    (prompt,) = read(".csv", "question,answer\nCafé?,Oui\n".encode("cp1252"), field="question", encoding="cp1252")
    assert (prompt.value, prompt.row) == ("Café?", {"question": "Café?", "answer": "Oui"})


@pytest.mark.parametrize(
    ("suffix", "bad", "cause"),
    [
        (".jsonl", b'{"prompt": "cut', "not valid JSON"),
        (".jsonl", b'{"question": "x"}', "--prompt-field"),
        (".jsonl", b'{"prompt": ""}', "empty"),
        (".jsonl", b'{"prompt": 7}', "must be text"),
        (".jsonl", b'{"prompt_tokens": [1, true]}', "token ids"),
        (".jsonl", b'{"messages": "Hi"}', "chat messages"),
        (".jsonl", b'{"prompt": "a", "prompt_tokens": [1]}', "both"),
        (".jsonl", b'{"prompt": "\\ud800"}', "UTF-8"),
        pytest.param(".jsonl", b"[" * 100 + b"]" * 100, "nested", id="deep"),
        pytest.param(".jsonl", b"[" * 100_000, "nested", id="deeper"),
        pytest.param(".jsonl", b"9" * 5000, "number", id="long-number"),
        pytest.param(".txt", b"x" * (rows.MAX_ROW_CHARS + 1), "longer than", id="long-row"),
        (".txt", b"Caf\xe9", "--encoding"),
        (".json", b"7,", "must be text"),
        (".csv", b'2,"never closed', "quote"),
        (".csv", b"2,one, two", "3 cells under 2 columns"),
    ],
)
def test_a_malformed_row_names_its_line_and_spares_the_rest(read, suffix, bad, cause):
    before, after = {
        ".txt": (b"\na\n", b"\nb\n"),
        ".jsonl": (b'\n{"prompt": "a"}\n', b'\n{"prompt": "b"}\n'),
        ".json": (b'[\n"a",\n', b'\n"b"]'),
        ".csv": (b"id,prompt\n1,a\n", b'\n3,"b"\n'),
    }[suffix]
    prompts = read(suffix, before + bad + after)
    assert [prompt.value for prompt in prompts] == ["a", None, "b"]
    assert prompts[1].place.startswith("line 3") and cause in prompts[1].error


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        (".xlsx", "x", "must end in"),
        (".txt", "\n\n", "no prompts"),
        (".txt", "Sky".encode("utf-16-le"), "--encoding"),
        (".csv", "question\nWhy?\n", "needs a header"),
        (".csv", "prompt,prompt\na,b\n", "repeats"),
        pytest.param(".csv", "id,prompt\n" + 'a","b\n' * 200, "broken quotes", id="quotes"),
        (".json", '[\n"a"\n"b"]', "line 3"),
        (".jsonl", '{"question": "a"}\n', "no usable row; line 1"),
        pytest.param(".txt", "\n" * (rows.MAX_ROWS + 1), "split it", id="lines"),
    ],
)
def test_an_unusable_file_is_refused(read, suffix, content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(suffix, content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(rows.MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidInputError, match="larger than"):
        rows.read_rows(tmp_path / "huge.txt", ["prompt"])


@quick
@given(
    texts=st.lists(st.text("ab é😀\"',;\t\n\\{[\u2028\x0c", min_size=1).filter(str.strip), min_size=1, max_size=5),
    form=st.sampled_from([".jsonl", ".json", ",", ";", "\t", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_what_the_standard_library_writes_reads_back(read, texts, form, newline, encoding):
    records = [{"id": str(number), "prompt": text} for number, text in enumerate(texts)]
    if form == ".jsonl":
        content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    elif form == ".json":
        content = json.dumps(records, indent=1)
    else:
        writer = csv.DictWriter(buffer := io.StringIO(), ["id", "prompt"], delimiter=form, lineterminator="\n")
        writer.writeheader()
        writer.writerows(records)
        form, content = ".csv", buffer.getvalue()
    prompts = read(form, content.replace("\n", newline).encode(encoding))
    assert [(prompt.value, prompt.row) for prompt in prompts] == list(zip(texts, records, strict=True))


PIECES = [
    b"prompt",
    b'{"prompt":',
    b'"a"',
    b"1e999",
    b"\xff\xfe",
    b"\\ud800",
    *(bytes([b]) for b in b'\0\xe9\n\r",;[]{}'),
]


@quick
@given(st.sampled_from(rows.SUFFIXES), st.sampled_from([b"", b"id,prompt\n1,a\n", b'"a"\n']), st.data())
def test_any_bytes_give_rows_that_can_be_written_or_one_error(read, suffix, start, data):
    try:
        prompts = read(suffix, start + b"".join(data.draw(st.lists(st.sampled_from(PIECES)))))
    except InvalidInputError as error:
        assert "\n" not in str(error)
        return
    for prompt in prompts:
        assert (prompt.value is None) != (prompt.error is None)
        assert json.loads(json_line({"input": prompt.row, "error": prompt.error}).encode())["input"] == prompt.row


@pytest.mark.parametrize("encoding", [None, "utf-8", "UTF-8", "utf8", "utf_8_sig"])
def test_a_bad_byte_fails_its_row_alone_however_utf8_is_spelled(read, encoding):
    assert [prompt.value for prompt in read(".txt", b"a\nCaf\xe9\nb\n", encoding=encoding)] == ["a", None, "b"]


@pytest.mark.parametrize(("ending", "cell"), [("\n", "a\rb"), ("\r\n", "a\rb"), ("\n", "a\r\nb"), ("\r\n", "a\nb")])
def test_a_quoted_cell_keeps_a_line_break_that_is_not_the_files_own(read, ending, cell):
    prompts = read(".csv", f'id,prompt{ending}1,"{cell}"{ending}2,c{ending}')
    assert [prompt.value for prompt in prompts] == [cell, "c"]


@pytest.mark.parametrize(("suffix", "line"), [(".txt", "{}"), (".jsonl", '"{}"'), (".json", '"{}"'), (".csv", '"{}"')])
def test_a_file_of_lines_is_never_in_memory_whole(tmp_path, suffix, line):
    path = tmp_path / f"prompts{suffix}"
    path.write_text("prompt\n" * (suffix == ".csv") + (line.format("x" * 20_000) + "\n") * 1000)
    tracemalloc.start()
    try:
        assert sum(prompt.error is None for prompt in from_file(path, chat=False)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 3
    finally:
        tracemalloc.stop()
