"""Duplicates, contamination and the split."""

import random
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator.data.dataset import load_dataset
from orchestrator.data.words import WordHashes
from orchestrator.job.load import load_job
from tests.support.jobs import mistakes_of, write_job, write_rows


def words(seed, count=40):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=5)) for _ in range(count))


def rows_of(count, start=0):
    return [{"prompt": words(n), "completion": words(n + 5000)} for n in range(start, start + count)]


def load(folder, rows, *settings):
    return load_dataset(load_job(write_job(folder, rows=rows), ["data.holdout=0", *settings]))


def test_exact_and_near_duplicates_are_dropped_counted_and_listed(tmp_path):
    rows = rows_of(30)
    shouted = {name: f"  {text.upper().replace(' ', ', ')}!" for name, text in rows[1].items()}
    edited = rows[2] | {"prompt": rows[2]["prompt"].replace(rows[2]["prompt"].split()[20], "other")}
    job = write_job(tmp_path, rows=[*rows, rows[0], shouted, edited])
    dataset = load_dataset(load_job(job, ["data.holdout=0"]))
    assert (dataset.train, dataset.dropped) == (rows, {"duplicate": 1, "near_duplicate": 2, "contaminated": 0})
    listed = [(row.line, row.reason, row.because_of.line) for row in orchestrator.data_dropped(job)]
    assert listed == [(31, "duplicate", 1), (32, "near_duplicate", 2), (33, "near_duplicate", 3)]
    kept = [
        len(load_dataset(load_job(job, ["data.holdout=0", f"data.dedupe={how}"])).train) for how in ("exact", "none")
    ]
    assert kept == [32, 33]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": f"{words(0, 300)} Ticket: {words(n + 1, 6)}", "completion": "billing"} for n in range(60)],
        [{"prompt": words(0, 100), "completion": label} for label in ("3", "-3", "billing")],
        [{"prompt": words(n + 1, 8), "completion": words(0, 300)} for n in range(3)],
        [{"system": words(0, 300), "prompt": words(n + 1, 5), "completion": "yes"} for n in range(3)],
        [{"prompt": f"{a} {sign} {b}", "completion": "4"} for a, sign, b in ("2+2", "2*2", "2^2")],
        [{"prompt": f"{words(0)} a {sign} b {words(1)}", "completion": words(2)} for sign in ("<", "<=", "==", "!=")],
        [{"prompt": words(0, 200), "chosen": words(1, 100), "rejected": words(n + 2, 9)} for n in range(3)],
        [{"context": words(0, 200), "question": words(n + 1, 7), "answer": "yes"} for n in range(3)],
        [{"system": words(n), "prompt": "What is the total?", "completion": "7"} for n in range(3)],
    ],
    ids=["template", "labels", "reply", "system prompt", "signs", "code", "rejected", "passage", "documents"],
)
def test_rows_that_only_look_alike_are_kept(tmp_path, rows):
    assert len(load(tmp_path, rows).train) == len(rows)


@pytest.mark.parametrize(
    "pair",
    [
        "-12|12",
        "\u221212|12",
        "a & b|a \u007c b",
        "1.5|15",
        "12|13",
        "x - y|x y",
        "a-b|a b",
        "!done|done",
        "~a|a",
        "n!|n",
        "x\u00b2|x2",
        "0xff|0xfe",
        "a @ b|a b",
        "six|ten",
        "negative 5|positive 5",
    ],
    ids=ascii,
)
@pytest.mark.parametrize("side", ["prompt", "completion"])
def test_a_difference_in_a_number_a_sign_or_an_operator_keeps_both_rows(tmp_path, pair, side):
    row = {"prompt": words(0, 80), "completion": words(1, 80)}
    rows = [row | {side: f"{words(2)} {text} {words(3)}"} for text in pair.split("|", 1)]
    assert load(tmp_path, [*rows, rows[1] | {side: rows[1][side].upper()}]).train == rows


def test_rows_that_differ_in_a_thought_or_a_weight_are_kept(tmp_path):
    question, answer = {"role": "user", "content": words(0)}, {"role": "assistant", "content": words(1)}
    changes = [{}, {"weight": 0}, {"reasoning": words(2)}, {"reasoning": words(3)}]
    assert (
        len(load(tmp_path, [{"messages": [question, answer | change, question, answer]} for change in changes]).train)
        == 4
    )


def test_a_row_that_is_repeated_so_often_as_to_look_like_a_template_is_still_dropped(tmp_path):
    assert len(load(tmp_path, [{"text": words(0) + " " * spaces} for spaces in range(100)]).train) == 1


def test_questions_in_several_wordings_or_in_a_system_prompt_are_found(tmp_path):
    questions = [{"question": f"{start} {words(n)}"} for n in range(4) for start in ("Solve", "Work out", "Tell me")]
    write_rows(tmp_path / "test.jsonl", questions)
    rows = [{"system": words(0), "prompt": "Go on.", "completion": "1"}, *rows_of(9, start=2)]
    assert load(tmp_path, rows, "data.benchmarks=test.jsonl").contamination[0].contaminated == 9


def test_text_without_spaces_is_compared_by_its_characters(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x4E64)))
    assert len(load(tmp_path, [{"text": text}, {"text": text[:-1]}, {"text": text[::-1]}]).train) == 2


@given(st.lists(st.text(max_size=20), min_size=1, max_size=6))
def test_a_rows_words_do_not_depend_on_its_neighbours(texts):
    together = WordHashes()
    for text in texts:
        together.add(text, "")
    list(together.batches())
    for number, text in enumerate(texts):
        alone = WordHashes()
        alone.add(text, "")
        assert next(alone.batches()).hashes.tolist() == together.of_row(number).tolist()


def test_rows_that_hold_13_words_of_a_benchmark_question_are_dropped(tmp_path):
    rows, questions = rows_of(20), [words(100 + n) for n in range(9)] + ["What is 2+2?"]
    rows[3]["prompt"] += " " + " ".join(questions[0].upper().split()[5:18])
    rows[4]["completion"] = ", ".join(questions[1].split()[:13]) + " " + rows[4]["completion"]
    rows[5]["prompt"] += " " + " ".join(questions[2].split()[:12])
    rows[6]["prompt"], rows[7]["prompt"] = "what is 2+2", "What is 2*2?"
    write_rows(tmp_path / "test.jsonl", [{"question": text, "answer": rows[0]["completion"]} for text in questions])
    dataset = load(tmp_path, rows, "data.benchmarks=test.jsonl")
    assert dataset.train == [row for number, row in enumerate(rows) if number not in {3, 4, 6}]
    assert [(found.rows, found.contaminated, found.removed) for found in dataset.contamination] == [(10, 3, True)]
    found = orchestrator.data_overlap(tmp_path / "rows.jsonl", tmp_path / "test.jsonl")
    assert [(row.line, question.line) for row, question in found.pairs] == [(4, 1), (5, 2), (7, 10)]
    assert len(load(tmp_path, rows, "data.benchmarks=test.jsonl", "data.decontaminate=no").train) == 20


def test_an_instruction_that_all_rows_share_is_no_contamination(tmp_path):
    rows = [row | {"prompt": f"{words(999, 30)} The {row['prompt']}"} for row in rows_of(30)]
    write_rows(tmp_path / "held.jsonl", rows[19:])
    dataset = load(tmp_path, rows[:20], "data.eval=held.jsonl")
    assert (dataset.train, dataset.eval) == (rows[:19], rows[19:])
    assert "every row overlaps" in mistakes_of(load, tmp_path, rows[19:], "data.eval=held.jsonl")[0].problem
    write_rows(tmp_path / "held.jsonl", rows[29:])
    assert len(load(tmp_path, rows[:20], "data.eval=held.jsonl").train) == 20


def test_the_split_comes_last_and_keeps_groups_together(tmp_path):
    rows = [row | {"Customer ID": number % 20} for number, row in enumerate(rows_of(100))]
    customer = {row["prompt"]: row["Customer ID"] for row in rows}
    dataset = load(tmp_path, rows * 2, "data.holdout=0.1", "data.group=customer_id")
    trained, held = ({customer[row["prompt"]] for row in split} for split in (dataset.train, dataset.eval))
    assert (len(dataset.train), len(dataset.eval), trained & held, dataset.ignored_columns) == (90, 10, set(), ())
    assert mistakes_of(load, tmp_path, rows, "data.group=shop")[0].key == "shop"


def test_short_questions_match_however_their_accents_are_stored(tmp_path):
    rows = [{"prompt": f"Où est le café {words(n, 2)} ?", "completion": "Là-bas, à côté"} for n in range(3)]
    apart = [{name: unicodedata.normalize("NFD", text) for name, text in row.items()} for row in rows]
    write_rows(tmp_path / "test.jsonl", apart[:1])
    dropped = load(tmp_path, [*rows, *rows_of(9), apart[1]], "data.benchmarks=test.jsonl").dropped
    assert dropped == {"duplicate": 0, "near_duplicate": 1, "contaminated": 1}


def test_messages_in_a_cell_are_read_whatever_rows_come_before(tmp_path):
    turns = '[{"role": "user", "content": "Hello"}]'
    rows = load(tmp_path, [*rows_of(2), {"prompt": turns, "completion": "Hi"}]).train
    assert rows[2]["prompt"] == [{"role": "user", "content": "Hello"}]
