"""The docstrings of the job's keys. Pydantic would collect them at every start, and few commands need one."""

import ast
import inspect
from functools import cache
from itertools import pairwise

from orchestrator.job import spec


def description(key: str) -> str:
    """Return the description of a dotted key such as `train.steps`."""
    section, _, name = key.rpartition(".")
    holder = spec.Job.model_fields[section].annotation if section else spec.Job
    return descriptions()[getattr(holder, "__name__", "")][name]


@cache
def descriptions() -> dict[str, dict[str, str]]:
    """Read the descriptions from the source of `spec`, by the name of the section's class and then by key."""
    classes = (node for node in ast.parse(inspect.getsource(spec)).body if isinstance(node, ast.ClassDef))
    return {
        node.name: {
            ast.unparse(field.target): ast.literal_eval(text.value)
            for field, text in pairwise(node.body)
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
        }
        for node in classes
    }
