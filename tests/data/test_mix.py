import json
from collections import Counter

import pytest

import orchestrator
from orchestrator.data.dataset import load_dataset
from orchestrator.job.load import load_job, override_job
from orchestrator.job.spec import Job
from orchestrator.planning.examine import examine
from tests.support.command import run
from tests.support.jobs import SMALL_MODEL, mistakes_of, write_rows


def chat(question, answer, system=None):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


TICKETS = [{"prompt": f"ticket {n}", "completion": f"team {n}"} for n in range(100)]
CHATS = [chat(f"chat {n}", f"reply {n}") for n in range(400)]
NOTES = [{"text": f"note {n}"} for n in range(50)]
PAIRS = [{"prompt": f"pair {n}", "chosen": "yes", "rejected": "no"} for n in range(20)]
FILES = {"tickets": TICKETS, "chats": CHATS, "notes": NOTES, "pairs": PAIRS}


def write_mix(folder, train, model=SMALL_MODEL, files=None, **data):
    for name, rows in (FILES | (files or {})).items():
        write_rows(folder / f"{name}.jsonl", rows)
    path = folder / "job.yaml"
    path.write_text(json.dumps({"model": str(model), "data": {"train": train, **data}}, indent=1))
    return path


def mix(folder, train, settings=(), **data):
    return load_dataset(load_job(write_mix(folder, train, **data), settings))


def source(name, /, **keys):
    return {"path": f"{name}.jsonl", **keys}


def sizes(dataset):
    return [len(part.train) for part in dataset.parts]


def texts(rows):
    return [json.dumps(row) for row in rows]


def test_sources_of_different_shapes_give_all_their_rows(tmp_path):
    dataset = mix(tmp_path, ["tickets.jsonl", source("chats"), source("notes")], holdout=0)
    assert dataset.train == TICKETS + CHATS + NOTES


@pytest.mark.parametrize(
    ("tickets", "chats", "expected"),
    [
        ({"weight": 3}, {"weight": 1}, [100, 33]),
        ({"weight": 0.75}, {"weight": 0.25}, [100, 33]),
        ({"weight": 1}, {"weight": 8}, [50, 400]),
        ({"weight": 2}, {}, [100, 50]),
        ({"weight": 2}, {"rows": 70}, [100, 70]),
        ({"weight": 1}, {"weight": 1, "rows": 30}, [30, 30]),
        ({"rows": 10**6}, {"rows": "5%"}, [100, 20]),
        ({"weight": 1, "repeat": 10}, {"weight": 1}, [400, 400]),
        ({"repeat": 3, "rows": 10}, {}, [30, 400]),
        ({"weight": 1e300}, {"weight": 1e-300}, [100, 1]),
    ],
)
def test_weights_and_limits_set_each_sources_rows(tmp_path, tickets, chats, expected):
    dataset = mix(tmp_path, [source("tickets", **tickets), source("chats", **chats)], holdout=0)
    assert sizes(dataset) == expected
    for part, keys in zip(dataset.parts, (tickets, chats), strict=True):
        times = Counter(texts(part.train)).values()
        assert max(times) <= keys.get("repeat", 1)
        assert max(times) - min(times) <= 1


def test_the_draw_follows_the_seed_and_a_larger_one_holds_the_smaller(tmp_path):
    def drawn(rows, seed):
        return set(texts(mix(tmp_path, [source("chats", rows=rows)], [f"train.seed={seed}"]).train))

    assert drawn(40, 0) == drawn(40, 0) != drawn(40, 1)
    assert drawn(40, 0) < drawn(80, 0)
    assert not drawn(40, 0) <= set(texts(CHATS[:100]))


def test_a_source_has_the_same_rows_and_split_alone_in_a_list_and_in_a_mix(tmp_path):
    alone = mix(tmp_path, "tickets.jsonl")
    assert alone.fingerprint == "db13f8fa5e9cf959afce4564d7438c9b212ede432e5580e0aabb10d27a5c1ab5"
    assert mix(tmp_path, [source("tickets", weight=3)]).fingerprint == alone.fingerprint
    assert not alone.eval_sources
    _, part = mix(tmp_path, [source("chats", weight=1), source("tickets", weight=3)]).parts
    assert (part.train, part.held_out) == (alone.train, alone.eval)


def test_the_holdout_has_the_shares_of_the_mix_and_none_of_its_rows(tmp_path):
    train = [source("tickets", weight=9), source("chats", weight=3), source("few", weight=1, repeat=5)]
    dataset = mix(tmp_path, train, files={"few": NOTES[:3]})
    assert sizes(dataset) == [90, 30, 10]
    assert dataset.eval_sources == {"tickets": 10, "chats": 4, "few": 1}
    assert [next(iter(row)) for row in dataset.eval] == ["prompt"] * 10 + ["messages"] * 4 + ["text"]
    assert set(texts(dataset.eval)).isdisjoint(texts(dataset.train))


def test_a_group_stays_on_one_side_across_sources(tmp_path):
    files = {
        "mails": [{"text": f"{n % 20} mail {n}", "customer": n % 20} for n in range(100)],
        "calls": [{"text": f"{n % 30} call {n}", "caller": n % 30} for n in range(90)],
    }
    train = [source("mails", group="customer"), source("calls", group="caller"), source("notes")]
    dataset = mix(tmp_path, train, files=files, holdout=0.3)
    trained, held = ({row["text"].split()[0] for row in rows} - {"note"} for rows in (dataset.train, dataset.eval))
    assert trained.isdisjoint(held)
    assert dataset.eval_sources == {"mails": 30, "calls": 27, "notes": 15}


def test_each_source_has_its_own_columns_or_those_of_data(tmp_path):
    files = {"a": [{"q": "one", "r": "1"}], "b": [{"frage": "zwei", "antwort": "2"}]}
    train = [
        source("a"),
        source("b", columns={"prompt": "frage", "completion": "antwort"}),
        source("notes", columns={}),
    ]
    dataset = mix(tmp_path, train, files=files, holdout=0, columns={"prompt": "q", "completion": "r"})
    assert dataset.train[:3] == [{"prompt": "one", "completion": "1"}, {"prompt": "zwei", "completion": "2"}, NOTES[0]]


def test_duplicates_are_found_across_sources_and_shapes_and_the_first_source_keeps_them(tmp_path):
    long = "please tell me why the invoice that you sent last week lists a fee that nobody here has ever agreed to pay"
    files = {
        "own": [*TICKETS[:2], {"system": "Be kind.", **TICKETS[2]}, {"prompt": long, "completion": "billing"}],
        "other": [
            chat("ticket 0", "team 0"),
            chat("Ticket  1.", "team 1"),
            chat("ticket 2", "team 2", "Be kind."),
            chat(f"{long} today", "billing"),
            chat("ticket 0", "another team"),
        ],
    }
    job = write_mix(tmp_path, ["own.jsonl", "other.jsonl"], files=files, holdout=0)
    dropped = {(row.line, row.reason, row.because_of.line) for row in orchestrator.data_dropped(job)}
    assert dropped == {(1, "duplicate", 1), (2, "near_duplicate", 2), (3, "duplicate", 3), (4, "near_duplicate", 4)}
    assert sizes(load_dataset(load_job(job))) == [4, 1]


def test_contamination_is_dropped_from_every_source_and_measured_between_them(tmp_path):
    files = {"exam": [{"question": "ticket 3"}, {"question": "chat 5"}]}
    dataset = mix(tmp_path, ["tickets.jsonl", "chats.jsonl"], files=files, holdout=0, benchmarks="exam.jsonl")
    assert sizes(dataset) == [99, 399]
    files = {"again": [chat(row["prompt"], "someone else") for row in reversed(TICKETS)]}
    (overlap,) = mix(tmp_path, ["tickets.jsonl", "again.jsonl"], files=files).contamination
    assert overlap.kind == "holdout"
    assert overlap.contaminated > overlap.rows / 2


def test_data_eval_takes_sources_too(tmp_path):
    files = {"exam": [chat("ticket 3", "any"), chat("new", "one")]}
    dataset = mix(tmp_path, ["tickets.jsonl"], files=files, eval=["exam.jsonl", source("notes", rows=5)])
    assert dataset.eval_sources == {"exam": 2, "notes": 5}
    assert len(dataset.train) == 99


def test_sources_are_named_after_their_paths():
    paths = ["a/train.jsonl", "b/train.jsonl.gz", "logs/*.jsonl", "hf://datasets/acme/chat.v2@main/data/*", "*"]
    job = Job.model_validate({"data": {"train": [*paths, {"path": "x", "name": "train-2"}]}})
    assert job.data.scored_sources == ("train", "train-3", "logs", "chat-v2", "data", "train-2")


def test_set_changes_one_source_by_its_name_also_in_a_stored_job(tmp_path):
    path = write_mix(tmp_path, ["tickets.jsonl", source("chats", weight=1)], holdout=0)
    loaded = load_job(path, ["data.train.tickets.weight=4"])
    assert sizes(load_dataset(loaded)) == [100, 25]
    assert sizes(load_dataset(override_job(loaded.job, path, ["data.train.chats.weight=2"]))) == [100, 50]
    (mistake,) = mistakes_of(load_job, path, ["data.train.general.weight=4"])
    assert "tickets or chats" in mistake.fix
    (mistake,) = mistakes_of(load_job, path, ["data.train.chats.weight=0"])
    assert mistake.file == "--set"


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (source("chats", weight=0), "give a number above 0"),
        (source("chats", rows=0), "give a number above 0"),
        (source("chats", rows=2.5), "not a whole number"),
        (source("chats", wieght=2), "did you mean weight?"),
        (source("chats", name="a.b"), "can't name a source"),
        (source("chats", columns={"question": "q"}), "is not one of the choices"),
        ({"weight": 2}, "data.train.path: is missing"),
        (["chats.jsonl"], "takes a single value"),
        (source("chats", name="first"), "two sources are called first"),
        (source("chat"), "did you mean chats.jsonl?"),
        (source("empty"), "holds no rows"),
        (source("tickets"), "every row of tickets repeats one of an earlier source"),
        (source("pairs"), "no method trains on both"),
    ],
)
def test_a_wrong_source_is_one_mistake_on_its_own_line(tmp_path, second, words):
    path = write_mix(tmp_path, [], files={"empty": []})
    path.write_text(
        f"model: {SMALL_MODEL}\ndata:\n  train:\n  - {{path: tickets.jsonl, name: first}}\n  - {json.dumps(second)}"
    )
    (mistake,) = mistakes_of(lambda: load_dataset(load_job(path)))
    assert mistake.line == 5
    assert words in str(mistake)


def test_the_chosen_answers_of_pairs_can_join_a_mix(tmp_path):
    dataset = mix(tmp_path, ["notes.jsonl", source("pairs", columns={"completion": "chosen"})], holdout=0)
    assert dataset.train[-1] == {"prompt": "pair 19", "completion": "yes"}


def test_long_text_in_a_mix_is_split_into_windows_and_not_cut(tmp_path, tiny_model):
    files = {"book": [{"text": "it is " * 200}]}
    path = write_mix(tmp_path, ["tickets.jsonl", "book.jsonl"], tiny_model, files, holdout=0)
    assert not examine(load_job(path, ["train.max_length=32"])).workload.job.train.truncate


def test_check_plan_and_preview_show_each_source(tmp_path, tiny_model):
    files = {"chats": [*CHATS, chat("ticket 0", "team 0")]}
    path = write_mix(tmp_path, [source("tickets", weight=3), source("chats", weight=1)], tiny_model, files)
    checked = orchestrator.check(path)
    tickets, chats = checked.data.sources
    assert (tickets.rows, tickets.train_rows, tickets.eval_rows, tickets.share) == (100, 90, 10, 0.75)
    assert (chats.rows, chats.dropped["duplicate"], chats.train_rows, chats.shape) == (401, 1, 30, "conversation")
    assert tickets.token_share + chats.token_share == pytest.approx(1)
    assert not [finding for finding in checked.findings if finding.key == "data.train"]
    assert "The rows are a mix: 90 of tickets (75%) and 30 of chats (25%)." in orchestrator.plan(path).notes
    assert [row.text[:4] for row in orchestrator.data_preview(path, rows=1)] == ["tick", "chat"]
    assert ["chats", "401", "1", "30", "25%"] in [line.split()[:5] for line in run("check", path).stdout.split("\n")]


@pytest.mark.parametrize("weight", [1, 2])
def test_check_finds_weights_that_waste_the_main_source_and_a_source_that_teaches_nothing(tmp_path, tiny_model, weight):
    path = write_mix(tmp_path, [source("chats", weight=weight), source("notes", weight=1)], tiny_model, holdout=0)
    (finding,) = [finding for finding in orchestrator.check(path).findings if finding.key == "data.train"]
    assert finding.message.startswith(f"only {50 * weight} of the 400 rows of chats are drawn, because notes has")
    files = {"long": [{"prompt": "it is " * 100, "completion": "it"}]}
    path = write_mix(tmp_path, ["tickets.jsonl", "long.jsonl"], tiny_model, files)
    (finding,) = orchestrator.check(path, ["train.max_length=32"]).errors
    assert finding.message == "no row of long has its answer within 32 tokens"


def test_a_stage_can_have_a_mix_of_its_own(tmp_path):
    path = write_mix(tmp_path, "pairs.jsonl")
    stages = [{"name": "sft", "data": {"train": ["tickets.jsonl", "chats.jsonl"], "holdout": 0}}, {"name": "dpo"}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"stages": stages}))
    loaded = load_job(path, ["stages.sft.data.train.tickets.weight=4"])
    assert [sizes(load_dataset(stage)) for stage in loaded.stages] == [[100, 25], [18]]
