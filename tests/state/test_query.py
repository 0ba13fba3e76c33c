from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.reports.filters import read_query
from orchestrator.state.query import Entry
from tests.support.jobs import mistakes_of

NOW = datetime(2027, 3, 10, 12, tzinfo=UTC)


def entry(run_id, name, days_ago, state="succeeded", usd=1.0, model="org/small", providers=("aws",), **tags):
    standing = tags.pop("standing", state)
    return Entry(
        run_id, name, state, standing, NOW - timedelta(days=days_ago), usd, [model], providers, [*tags.items()]
    )


ENTRIES = [
    entry("b1", "100% done", 9, usd=3, size="10", team="Search"),
    entry("b2", "1000 done", 8, "failed", usd=0.5, size="9", team="search-2"),
    entry("c1", "a_b", 5, "cancelled", standing="stopped early", providers=("runpod", "aws")),
    entry("c2", "axb", 3, "cancelled", model="Qwen/Big", providers=("runpod",), formula="a=b"),
    entry("d1", 'ŻÓŁW o\'neil "x"', 1, "pending", usd=0, providers=()),
]


def found(**typed):
    return " ".join(entry.id for entry in read_query(NOW, **typed).select(ENTRIES).items)


@pytest.mark.parametrize(
    ("typed", "ids"),
    [
        ({"name": "0%"}, "b1"),
        ({"name": "a_b"}, "c1"),
        ({"name": "*"}, ""),
        ({"name": "żółw"}, "d1"),
        ({"name": "z\u0307o\u0301"}, "d1"),
        ({"name": "'neil \""}, "d1"),
        ({"name": "C"}, "c2 c1"),
        ({"state": "FAILED, pending"}, "d1 b2"),
        ({"state": ["cancelled"]}, "c2 c1"),
        ({"state": "stopped-early"}, "c1"),
        ({"tag": "team=search"}, "b1"),
        ({"tag": "team"}, "b2 b1"),
        ({"tag": ["team", "size=9"]}, "b2"),
        ({"tag": "formula=a=b"}, "c2"),
        ({"model": "qwen"}, "c2"),
        ({"provider": "RunPod"}, "c2 c1"),
        ({"since": "6d", "until": "2d"}, "c2 c1"),
        ({"provider": "aws", "state": "cancelled"}, "c1"),
        ({"name": " ", "state": "", "tag": [""], "since": "", "sort": "", "page": ""}, "d1 c2 c1 b2 b1"),
    ],
)
def test_filters_take_plain_text_in_any_case(typed, ids):
    assert found(**typed) == ids


@pytest.mark.parametrize(
    ("sort", "ids"),
    [
        ("date", "b1 b2 c1 c2 d1"),
        ("-cost", "b1 c2 c1 b2 d1"),
        ("name", "b1 b2 c1 c2 d1"),
        ("state", "c2 b2 d1 c1 b1"),
        ("-model", "c2 d1 c1 b2 b1"),
        ("provider", "c1 b2 b1 c2 d1"),
        ("tag:size", "b2 b1 d1 c2 c1"),
        ("-tag:size", "b1 b2 d1 c2 c1"),
    ],
)
def test_equal_ones_are_newest_first_and_those_without_a_value_last(sort, ids):
    assert found(sort=sort) == ids


def test_the_pages_hold_each_one_once():
    assert [found(limit=2, page=page) for page in (1, 2, 3, 4, 10**30)] == ["d1 c2", "c1 b2", "b1", "", ""]
    last = read_query(NOW, limit=2, page=3).select(ENTRIES)
    assert (last.total, last.pages, last.skipped) == (5, 3, 4)


@pytest.mark.parametrize(
    ("option", "value", "said"),
    [
        ("state", "faild", "failed"),
        ("sort", "price", "cost"),
        ("sort", "tag:", "names no tag"),
        ("sort", "-", "not one of the choices"),
        ("tag", "=x", "names no tag"),
        ("since", "soon", "is not a time"),
        ("page", 0, "too small"),
        ("page", "two", "not a number"),
        ("limit", -1, "too small"),
        ("name", "a\udc80", "control character"),
    ],
)
def test_a_bad_value_is_refused_with_its_option(option, value, said):
    (mistake,) = mistakes_of(read_query, NOW, **{option: value})
    assert mistake.file == f"--{option}"
    assert said in str(mistake)
