import gzip
import json
import shutil

import pyarrow.parquet
import pytest

from orchestrator.data.dataset import load_dataset
from orchestrator.job.load import load_job
from tests.support.jobs import ROWS, mistakes_of, write_job, write_rows

PAIR = {"prompt": "a", "completion": "b"}
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def load(folder, content, name="data.jsonl", settings=()):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(load_job(write_job(folder), [f"data.train={name}", "data.holdout=0", *settings]))


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"text": "a", "id": 7}, {"text": "a"}),
        ({"Question": "a", "Answer": "b"}, PAIR),
        ({"input": "a", "output": "b"}, PAIR),
        ({"text": "a", "output": "b"}, PAIR),
        ({"instruction": "a", "input": " ", "output": "b"}, PAIR),
        ({"instruction": "a", "input": float("nan"), "output": "b"}, PAIR),
        ({"question": "a", "context": "c", "answer": "b"}, {"prompt": "a\n\nc", "completion": "b"}),
        ({"instruction": "a", "input": "", "output": "b", "text": "a b"}, PAIR),
        ({"instruction": "a", "input": "c", "output": "b"}, {"prompt": "a\n\nc", "completion": "b"}),
        ({"prompt": "a", "completion": 42}, {"prompt": "a", "completion": "42"}),
        ({"prompt": CHAT[:1], "completion": "b"}, {"prompt": CHAT[:1], "completion": CHAT[1:]}),
        ({"system": "s", **PAIR}, {"prompt": [{"role": "system", "content": "s"}, CHAT[0]], "completion": CHAT[1:]}),
        ({"messages": CHAT}, {"messages": CHAT}),
        ({"conversations": [{"from": "Human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {"messages": CHAT}),
        ({"messages": [{"role": "USER", "content": [{"type": "text", "text": "a"}]}, CHAT[1]]}, {"messages": CHAT}),
    ],
)
def test_common_shapes_and_aliases_load(tmp_path, record, row):
    assert load(tmp_path, json.dumps(record)).train == [row]


def test_a_number_keeps_its_spelling(tmp_path):
    assert load(tmp_path, '{"prompt": "price", "completion": 1.50}').train[0]["completion"] == "1.50"


def test_columns_can_be_named(tmp_path):
    settings = ["data.columns={prompt: ticket, completion: team}"]
    assert load(tmp_path, '{"ticket": "a", "team": "b", "prompt": "no"}', settings=settings).train == [PAIR]


def test_a_column_that_is_not_trained_on_is_named(tmp_path):
    record = '{"text": "a", "label": "b"}'
    assert load(tmp_path, record).ignored_columns == ("label",)
    assert load(tmp_path, record, settings=["data.columns.completion=label"]).train == [PAIR]
    assert (
        "would not be trained on"
        in mistakes_of(load, tmp_path, record, settings=["data.columns.chosen=label"])[0].problem
    )


LINES = '{"prompt": "a, \u00e9", "completion": "b"}\n{"prompt": "c\\nd", "completion": "e"}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.jsonl.zst", pyarrow.compress(LINES.encode(), "zstd", asbytes=True)),
        ("a.json", json.dumps([json.loads(line) for line in LINES.splitlines()], indent=2)),
        ("a.csv", 'prompt,completion\r\n"a, \u00e9",b\r\n"c\r\nd",e\r\n,\r\n'),
        ("a.txt", LINES),
        ("a.txt", 'prompt\tcompletion\r\na, \u00e9\tb\r\n"c\r\nd"\te\r\n'.encode("utf-16")),
        ("a.csv", 'sep=;\nPrompt;Completion\na, \u00e9;b\n"c\nd";e'),
        ("a.tsv", 'prompt\tcompletion\na, \u00e9\tb\n"c\nd"\te\n'),
        ("a.jsonl", "```json\n// exported\n" + LINES.replace('"}', '",},') + "```"),
        ("a.csv", '```csv\nprompt,completion\n"a, \u00e9",b\nprompt,completion\n"c\nd",e\n```\n'),
        ("a.json", json.dumps({"version": 1, "data": [json.loads(line) for line in LINES.splitlines()]})),
    ],
    ids=range(13),
)
def test_the_same_rows_have_the_same_fingerprint_however_they_were_saved(tmp_path, name, content):
    assert load(tmp_path, content, name).fingerprint == load(tmp_path, LINES).fingerprint


@pytest.mark.parametrize(
    ("line", "field", "said"),
    [
        ('{"prompt": "a"}', "completion", "missing"),
        ('{"prompt": "a", "completion": null}', "completion", "missing"),
        ('{"prompt": "a", "completion": " "}', "completion", "empty"),
        ('{"prompt": {"x": 1}, "completion": "b"}', "prompt", "an object"),
        ('{"prompt": "a", "completion": "\\ud83d"}', "completion", "surrogate"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "messages[0].role", "narrator"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "messages", "no assistant"),
        ('{"text": "a"}', None, "plain text"),
        ('{"q": "a"}', None, "columns"),
        ('{"prompt": "a", ', None, "not valid JSON"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, line, field, said):
    good = json.dumps(PAIR)
    (mistake,) = mistakes_of(load, tmp_path, f"{good}\n\n{line}\n{good}\n")
    assert (mistake.file, mistake.line, mistake.key) == (str(tmp_path / "data.jsonl"), 3, field)
    assert said in str(mistake)


def test_a_csv_row_with_an_unquoted_comma_is_refused(tmp_path):
    (mistake,) = mistakes_of(load, tmp_path, "prompt,completion\na,b\nc, d,e\n", "a.csv")
    assert (mistake.line, "3 cells" in mistake.problem) == (3, True)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Za\u017c\u00f3\u0142\u0107 g\u0119\u015bl\u0105", "cp1250"),
        ("P\u0159\u00edli\u0161 \u017elu\u0165ou\u010dk\u00fd", "iso-8859-2"),
        ("ya\u011f\u0131z \u015fof\u00f6r", "windows-1254"),
        ("caf\u00e9", "cp1252"),
        ("\u65e5\u672c", "Shift_JIS"),
        ("caf\u00e9", "utf-16-le"),
    ],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding):
    content = f"text\n{text}\n".encode(encoding)
    (mistake,) = mistakes_of(load, tmp_path, content, "a.csv")
    assert ("encoding" in mistake.problem, "data.encoding" in mistake.fix) == (True, True)
    assert load(tmp_path, content, "a.csv", [f"data.encoding={encoding}"]).train == [{"text": text}]


def test_utf_16_without_its_mark_is_refused_under_a_name_that_needs_the_mark(tmp_path):
    assert "BOM" in mistakes_of(load, tmp_path, LINES.encode("utf-16-le"), settings=["data.encoding=utf-16"])[0].problem


@pytest.mark.parametrize("name", ["klingon", "base64"])
def test_an_unknown_encoding_is_a_mistake_in_the_job(tmp_path, name):
    assert mistakes_of(load, tmp_path, LINES, settings=[f"data.encoding={name}"])[0].key == "data.encoding"


def test_each_text_file_is_a_document_and_a_long_one_loses_nothing(tmp_path, monkeypatch):
    text = "# Notes\n\n[Home](a.md)\n" + "a line of words\n" * 9
    (tmp_path / "b.txt").write_text("Other words.")
    (tmp_path / "a.md").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load(tmp_path, "", "c.txt", ["data.train=?.*"]).train == [{"text": text}, {"text": "Other words."}]
    example = '```json\n{"a": 1}\n```\n\nThat is JSON.'
    assert load(tmp_path, example, "a.md").train == [{"text": example}]
    monkeypatch.setattr("orchestrator.data.files.MAX_ROW_CHARACTERS", 60)
    pieces = [row["text"] for row in load(tmp_path, text, "a.md", ["data.dedupe=none"]).train]
    assert ("".join(pieces), len(pieces)) == (text, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_file_reads_the_same_wherever_its_pieces_are_cut(tmp_path, monkeypatch, name, encoding):
    rows = [{"prompt": f"caf\u00e9 {n}\n", "completion": f'"{n}"'} for n in range(40)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    if name == "a.csv":
        lines = ["Export of 3 May", "", "prompt,completion", *(f'"caf\u00e9 {n}\r\n","""{n}"""' for n in range(40))]
    monkeypatch.setattr("orchestrator.base.decoding.CHUNK_BYTES", 7)
    monkeypatch.setattr("orchestrator.data.files.MAX_ROW_CHARACTERS", 60)
    dataset = load(
        tmp_path, "\r\n".join(lines).encode(encoding), name, ["data.encoding=cp1252"] * (encoding == "cp1252")
    )
    assert (dataset.train, dataset.train.row_file.place(39)[1]) == (rows, 82 if name == "a.csv" else 40)


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("a.jsonl", '\n{"text": "', '"}'), ("a.jsonl", '\n{"text": "', ""), ("a.csv", "text\n", "")],
)
def test_a_row_beyond_the_size_limit_is_refused_by_line(tmp_path, name, start, end):
    (mistake,) = mistakes_of(load, tmp_path, start + "word " * 2**20 + end, name)
    assert (mistake.line, "longer than 2,097,152 characters" in mistake.problem) == (2, True)


def test_a_quote_in_an_unquoted_tsv_is_text_and_a_row_is_not_taken_for_the_header(tmp_path):
    rows = load(tmp_path, 'prompt\tcompletion\n"open\ta\n"Hi" she said\tb\nshut"\t"c\nd"\n', "a.tsv").train
    assert [tuple(row.values()) for row in rows] == [('"open', "a"), ('"Hi" she said', "b"), ('shut"', "c\nd")]
    assert (
        "no column is known" in mistakes_of(load, tmp_path, "body,type\na,post\nb,text\nc,link\n", "a.csv")[0].problem
    )


def test_transcripts_are_split_at_the_last_speaker(tmp_path):
    start = "\n\nHuman: hi\n\nAssistant:"
    (row,) = load(tmp_path, json.dumps({"chosen": f"{start} I can help", "rejected": f"{start} I can not"})).train
    assert (row["prompt"], row["chosen"]) == (start, " I can help")


def test_an_empty_file_is_refused(tmp_path):
    assert "no rows" in mistakes_of(load, tmp_path, "\n")[0].problem


def test_the_holdout_follows_the_seed_and_loses_no_row(tmp_path):
    path = write_job(tmp_path)
    first, again, other = (load_dataset(load_job(path, [f"train.seed={seed}"])) for seed in (0, 0, 1))
    assert (len(first.train), len(first.eval)) == (24, 3)
    assert sorted([*first.train, *first.eval], key=str) == sorted(ROWS, key=str)
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_a_glob_reads_its_files_in_order_and_leaves_out_the_eval_file(tmp_path):
    write_rows(tmp_path / "part-2.jsonl", ROWS[1:2])
    write_rows(tmp_path / "part-1.jsonl", ROWS[:1])
    dataset = load_dataset(
        load_job(write_job(tmp_path), ["data.train=*.jsonl", "data.eval=rows.jsonl", "data.decontaminate=no"])
    )
    assert (dataset.train, dataset.eval) == (ROWS[:2], ROWS)


def test_a_hub_dataset_is_read_from_its_parquet_files(tmp_path, monkeypatch):
    snapshot = tmp_path / "datasets--acme--sums" / "snapshots" / ("c0ffee" * 6 + "0000")
    (snapshot / "main").mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)
    pyarrow.parquet.write_table(pyarrow.table({"question": ["1+1"], "answer": [2]}), snapshot / "main/train-0.parquet")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def rows_of(url):
        return load_dataset(load_job(write_job(tmp_path), [f"data.train=hf://datasets/{url}"])).train

    (snapshot / "main" / "test.jsonl").write_text(json.dumps(PAIR))
    for url in ("acme/sums/main/train-*.parquet", "acme/sums/main", "acme/sums"):
        assert rows_of(url) == [{"prompt": "1+1", "completion": "2"}]
    shutil.copytree(snapshot / "main", snapshot / "socratic")
    assert "main or socratic" in mistakes_of(rows_of, "acme/sums")[0].fix
    for url, said in (("acme/sums/test*", "no file"), ("acme/other/a", "not been downloaded"), ("sums", "not name")):
        assert said in mistakes_of(rows_of, url)[0].problem


def test_a_parquet_folder_of_parts_with_an_empty_row_reads_like_a_clean_file(tmp_path):
    job = write_job(tmp_path)
    parts = tmp_path / "rows.parquet"
    parts.mkdir()
    (parts / "_SUCCESS").touch()
    for number, rows in enumerate((ROWS[:9], [*ROWS[9:], dict.fromkeys(ROWS[0])])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parts / f"part-{number}.snappy.parquet")
    clean, parted = (load_dataset(load_job(job, [f"data.train=rows.{kind}"])) for kind in ("jsonl", "parquet"))
    assert parted.fingerprint == clean.fingerprint
