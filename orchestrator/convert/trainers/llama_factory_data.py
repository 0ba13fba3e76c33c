"""The datasets of a LLaMA-Factory config as a job's sources. The config has their names, and another file the rest."""

import json
import posixpath
from typing import Any

from orchestrator.base.errors import quoted
from orchestrator.base.wording import closest
from orchestrator.convert.trainers.conversion import Config, Reasons
from orchestrator.convert.trainers.paths import (
    Source,
    carry_holdout,
    check_message_keys,
    check_role,
    find_local,
    hub_source,
    is_on_the_hub,
    local_source,
    put_sources,
)
from orchestrator.job.document import PlainScalar, parse
from orchestrator.job.load import read_text

INFO_FILE = "dataset_info.json"
_COLUMNS = {
    "prompt": "prompt",
    "query": "input",
    "response": "completion",
    **{name: name for name in ("history", "messages", "system", "tools", "chosen", "rejected")},
}
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "call",
}
_MEDIA: Reasons = {"images videos audios": "training on pictures or sound"}
_ELSEWHERE = "download it, and name its file under file_name"


def carry_data(config: Config, *, is_text: bool) -> None:
    """Carry over what is trained and evaluated on. With `is_text`, a row's prompt is plain text."""
    folder = config.text("dataset_dir", "data")
    described = _read_info(config, folder)
    most = config.whole("max_samples")
    if most:
        config.leave("max_samples", "that many rows of each source are drawn at random, in place of the first")
    for key, job_key in (("dataset", "data.train"), ("eval_dataset", "data.eval")):
        sources = [_read_dataset(config, key, name, folder, described, is_text=is_text) for name in config.names(key)]
        for source in sources:
            source["rows"] = min(filter(None, (source.get("rows"), most)), default=None)
        if key == "dataset":
            _add_weights(config, sources)
        put_sources(config, key, job_key, sources)
    carry_holdout(config, "val_size")
    config.put("dataset", "data.dedupe", "none")


def _read_info(config: Config, folder: str) -> dict[str, Any] | None:
    """Read the file that describes the datasets. None if it is not on this computer."""
    path = find_local(config.conversion, posixpath.join(folder, INFO_FILE))
    if path is None:
        return None
    try:
        described = json.loads(read_text(path, "correct dataset_dir"))
    except (ValueError, RecursionError):
        described = None
    if not isinstance(described, dict):
        config.refuse("dataset_dir", f"{path} is not a JSON object", "mend it")
        return {}
    return described


def _read_dataset(
    config: Config, key: str, name: str, folder: str, described: dict[str, Any] | None, *, is_text: bool
) -> Source:
    if folder == "ONLINE":
        return hub_source(config, key, name, split="" if key == "dataset" else "train")
    if described is None:
        config.leave(key, f"{INFO_FILE} is not on this computer, so the paths under data are guesses from the names")
        if folder.startswith("REMOTE:"):
            return hub_source(config, "dataset_dir", folder.removeprefix("REMOTE:"), file=f"{name}.json*")
        return local_source(config, key, posixpath.join(folder, f"{name}.json*"))
    if not isinstance(described.get(name), dict):
        guess = closest(name, list(described))
        fix = f"did you mean {guess}?" if guess else "describe it there"
        config.refuse(key, f"{quoted(name)} is not in {posixpath.join(folder, INFO_FILE)}", fix)
        return {"path": name}
    entry = config.within(key, {name: described[name]}).section(name)
    source = _locate(entry, folder, "train" if key == "dataset" else "")
    source |= {"rows": entry.whole("num_samples"), "columns": _read_columns(entry, is_text=is_text)}
    entry.leave_the_rest({})
    return source


def _locate(entry: Config, folder: str, usual_split: str) -> Source:
    hub_id = entry.text("hf_hub_url")
    file = entry.text("file_name")
    elsewhere = [key for key in ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name") if entry.take(key)]
    if hub_id:
        split = entry.text("split", "train")
        part = entry.text("folder") or entry.text("subset")
        return hub_source(entry, "hf_hub_url", hub_id, part=part, split="" if split == usual_split else split)
    if elsewhere or not file:
        entry.refuse(next(iter(elsewhere), "file_name"), "the data is neither a file nor on the Hub", _ELSEWHERE)
        return {"path": folder}
    return local_source(entry, "file_name", posixpath.join(folder, file))


def _read_columns(entry: Config, *, is_text: bool) -> dict[str, str]:
    entry.take("formatting")  # The shape is read from the rows.
    entry.take("ranking")
    tags = entry.section("tags")
    check_message_keys(entry, "tags", tags.text("role_tag", "from"), tags.text("content_tag", "value"))
    for tag, role in _ROLE_TAGS.items():
        if tags.has(tag):
            check_role(tags, tag, role, tags.text(tag))
    given = entry.section("columns")
    given.refuse_all(_MEDIA)
    if is_text:
        return {"text": given.text("prompt", "instruction")}
    columns = {ours: given.text(theirs) for theirs, ours in _COLUMNS.items()}
    given.leave_the_rest({})
    return {column: name for column, name in columns.items() if name}


def _add_weights(config: Config, sources: list[Source]) -> None:
    strategy = config.text("mix_strategy", "concat")
    if strategy == "concat":
        return
    weights = config.names("interleave_probs") or ["1"] * len(sources)
    if len(weights) != len(sources):
        config.refuse("interleave_probs", "does not have a number for each dataset", "give one for each")
        return
    for source, weight in zip(sources, weights, strict=True):
        source["weight"] = PlainScalar(weight)
    if strategy != "interleave_under":
        config.leave("mix_strategy", "the mix ends with its scarcest source, unless you give that one repeat: N")


def carry_v1_data(config: Config) -> None:
    """Carry over the data of a config for the trainer called v1. Pairs make the method DPO."""
    for key, job_key in (("train_dataset", "data.train"), ("eval_dataset", "data.eval")):
        entries = _v1_entries(config, key)
        if any(entry.peek("converter") == "pair" for entry in entries):
            config.put(key, "method", "dpo")
        put_sources(config, key, job_key, [_read_v1_dataset(entry, job_key) for entry in entries])
    carry_holdout(config, "eval_dataset")
    config.put("train_dataset", "data.dedupe", "none")


def _v1_entries(config: Config, key: str) -> list[Config]:
    typed = config.text(key)
    if not typed:
        return []
    if not typed.endswith(".yaml"):
        source = "hf_hub" if is_on_the_hub(config.conversion, typed) else "local"
        return [config.within(key, {"path": typed, "source": source})]
    path = find_local(config.conversion, typed)
    described = parse(read_text(path, "check its permissions"), str(path)).data if path else None
    if not isinstance(described, dict):
        config.refuse(
            key, f"{quoted(typed)} is no list of datasets on this computer", "download it, or correct the path"
        )
        return []
    holder = config.within(key, described)
    return [holder.section(name) for name in described]


def _read_v1_dataset(entry: Config, job_key: str) -> Source:
    place = entry.text("source", "hf_hub")
    split = entry.text("split", "train")
    if place == "hf_hub":
        is_usual = split == "train" and job_key == "data.train"
        source = hub_source(entry, "path", entry.text("path"), split="" if is_usual else split)
    else:
        source = local_source(entry, "path", entry.text("path"))
    if place not in {"hf_hub", "local"}:
        entry.refuse("source", "the data is neither a file nor on the Hub", "download it, and write source: local")
    if entry.text("converter", "alpaca") not in {"alpaca", "sharegpt", "pair"}:
        entry.refuse("converter", "builds its rows with code that can't be run here", "save the rows as messages")
    rows = entry.whole("size")
    times = entry.number("weight", 1)
    entry.leave_the_rest({})
    if rows:
        return source | {"rows": round(rows * times)}
    if times < 1:
        return source | {"rows": times}
    if times % 1:
        entry.leave("weight", f"rows are repeated a whole number of times, here {round(times)}")
    return source | {"repeat": round(times) if round(times) > 1 else None}
