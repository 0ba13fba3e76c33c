"""The `datasets` of an Axolotl config as a job's sources."""

import re

from orchestrator.base.errors import quoted
from orchestrator.convert.trainers import recipe
from orchestrator.convert.trainers.conversion import Config, Reasons
from orchestrator.convert.trainers.paths import (
    Source,
    carry_holdout,
    check_message_keys,
    check_role,
    hub_source,
    is_on_the_hub,
    local_source,
    put_sources,
)
from orchestrator.data.messages import ROLES, WEIGHT_KEYS

Columns = dict[str, str]

_REWORDED = "rows go through the job's chat template, and not this prompt format, so prompt the result with that"
_WORDED_TYPES: dict[str, Columns] = {
    "alpaca": {},
    "alpaca_chat": {},
    "alpaca_instruct": {},
    "alpaca_w_system": {},
    "alpaca_chat.load_no_prompt": {},
    "alpaca_instruct.load_no_prompt": {},
    "alpaca_chat.load_qa": {"prompt": "question", "completion": "answer"},
    "alpaca_w_system.load_open_orca": {"prompt": "question", "completion": "response"},
    "gpteacher": {"prompt": "instruction", "completion": "response"},
    "oasst": {"prompt": "INSTRUCTION", "completion": "RESPONSE"},
    "sharegpt": {},
}
"""The types that put a wording of their own around the columns, which are found by name where none is given here."""
_PAIR_TYPES: dict[str, Columns] = {
    "default": {},
    "argilla": {},
    "argilla_chat": {},
    "icr": {"prompt": "input"},
    "intel": {"prompt": "question"},
    "prompt_pairs": {},
    "ultra": {},
}
_FIELDS = {
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_prompt": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
}
_REFUSED: Reasons = {
    "message_field_training_detail": "training on parts of a turn",
    "input_transform": "a transform of your own",
    "shards skip": "a part of a dataset that is chosen by position",
}
_LEFT: Reasons = {
    "chat_template chat_template_jinja conversation": recipe.OWN_TEMPLATE,
    "drop_system_message": "system prompts are kept",
    "train_on_eos train_on_eot": "the token that ends each answer is trained",
    "*_thinking template_thinking_key": "thoughts are found by name or by their tags, and shown as the template does",
    "ds_type": "the format is read from the file",
    "system_prompt": recipe.NO_SYSTEM_PROMPT,
    "*format": _REWORDED,
}
_SPLIT = re.compile(r"(\w+)(?:\[0?:(\d+%?)\])?")


def carry_data(config: Config) -> None:
    """Carry over what is trained and evaluated on."""
    sources = [source for entry in config.entries("datasets") for source in _read_dataset(entry, "train")]
    for entry in config.entries("pretraining_dataset"):
        if is_on_the_hub(config.conversion, str(entry.peek("path"))) and not entry.has("data_files"):
            fix = "a job downloads its data whole, so choose some of its files with data_files"
            entry.refuse("path", "asks for streaming a corpus, which orchestrate does not have", fix)
        sources += _read_dataset(entry, "train", default_type="pretrain")
    put_sources(config, "datasets", "data.train", sources)
    evaluated = [source for entry in config.entries("test_datasets") for source in _read_dataset(entry, "")]
    put_sources(config, "test_datasets", "data.eval", evaluated)
    carry_holdout(config, "val_set_size")
    config.put(
        "dataset_exact_deduplication",
        "data.dedupe",
        "exact" if config.switch("dataset_exact_deduplication") else "none",
    )
    if not config.switch("shuffle_merged_datasets", default=True):
        config.leave("shuffle_merged_datasets", "the rows of all sources are shuffled together")


def _read_dataset(entry: Config, usual_split: str, default_type: str = "") -> list[Source]:
    """Read one entry, which gives a source for each of its files. `usual_split` is the one that needs no naming."""
    entry.refuse_all(_REFUSED)
    columns = _read_type(entry, default_type) | _read_fields(entry)
    _check_messages(entry)
    split, rows = _read_split(entry)
    path = entry.text("path")
    files = entry.names("data_files")
    if rows and len(files) > 1:
        entry.refuse("split", "takes a slice of several files", "give each file an entry of its own")
    if is_on_the_hub(entry.conversion, path):
        place = {"revision": entry.text("revision"), "part": entry.text("name")}
        split = "" if split == usual_split else split
        sources = [hub_source(entry, "path", path, **place, split=split, file=file) for file in files or [""]]
    elif path or files:
        sources = [local_source(entry, "path", file) for file in files or [path]]
    else:
        sources = []
    entry.leave_the_rest(_LEFT)
    return [source | {"rows": rows, "columns": dict(columns)} for source in sources]


def _read_split(entry: Config) -> tuple[str, int | str | None]:
    """Return the split's name, and how many of its rows are taken."""
    typed = entry.text("split", "train")
    match = _SPLIT.fullmatch(typed)
    if not match:
        entry.refuse("split", f"{quoted(typed)} chooses rows by position", "write it like train or train[:10%]")
        return "train", None
    name, rows = match.groups()
    if rows in {None, "100%"}:
        return name, None
    entry.leave("split", "that many rows are drawn at random, in place of the first")
    return name, int(rows) if rows.isdecimal() else rows


def _read_type(entry: Config, default: str) -> Columns:
    if isinstance(entry.peek("type"), dict):
        own = entry.section("type")
        columns = _read_fields(own)
        own.leave_the_rest(_LEFT)
        return columns
    name = entry.text("type", default).partition(":")[0]
    family, _, variant = name.partition(".")
    method = entry.conversion.get("method")
    if name in {"completion", "pretrain"}:
        return {"text": entry.text("field") or entry.text("text_column", "text")}
    if family in {"chat_template", "passthrough", "user_defined"} or (not name and method != "sft"):
        return {}
    if name in _WORDED_TYPES:
        entry.leave("type", _REWORDED)
        return _WORDED_TYPES[name]
    if family in {"chatml", "llama3", "zephyr"} and variant in _PAIR_TYPES:
        entry.leave("type", _REWORDED)
        return _PAIR_TYPES[variant]
    problem = f"{quoted(name)} builds its rows with code that can't be run here"
    if not name:
        problem = "is not given, which means rows that are tokens already"
    entry.refuse("type", problem, "save the rows as messages, and write type: chat_template")
    return {}


def _read_fields(entry: Config) -> Columns:
    return {column: entry.text(key) for key, column in _FIELDS.items() if entry.has(key)}


def _check_messages(entry: Config) -> None:
    """Refuse the settings with which a conversation would be read or trained in another way than there."""
    mappings = entry.section("message_property_mappings")
    role = mappings.text("role") or entry.text("message_field_role", "role")
    content = mappings.text("content") or entry.text("message_field_content", "content")
    check_message_keys(entry, "message_property_mappings", role, content)
    mappings.leave_the_rest({"*": "the other keys of a message keep their names"})
    roles = entry.section("roles")
    for role in ("system", "user", "assistant", "tool"):
        for named in roles.names(role):
            check_role(roles, role, role, named)
    roles.leave_the_rest({})
    for named in entry.names("roles_to_train"):
        if ROLES.get(named.casefold()) != "assistant":
            fix = "train the assistant's turns, or all with train_on_inputs: true"
            entry.refuse("roles_to_train", f"asks for training the turns of {quoted(named)}", fix)
    if entry.text("message_field_training", "train") not in WEIGHT_KEYS:
        fix = "in the data, give the turns that are not trained weight: 0"
        entry.refuse("message_field_training", "names a key of a message that would not be read", fix)
