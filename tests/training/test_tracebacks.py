import pytest

from orchestrator_training.agent.tracebacks import find_failing_line

START = "Traceback (most recent call last):\n"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (START + 'File "{0}/train.py", line 9\nFile "{0}/a/b.py", line 2\nFile "/usr/lib/json.py", line 5', "a/b.py:2"),
        (START + '[rank1]: File "train.py", line 4\n' + START + 'File "/torch/run.py", line 7', "train.py:4"),
        (START + 'File "{0}/train.py", line 3\nFile "{0}/env/site-packages/c.py", line 8', "train.py:3"),
        ("./run.sh: line 12: pyton: command not found", "run.sh:12"),
        (START + 'File "<string>", line 1\nFile "\0", line 2', None),
    ],
)
def test_the_innermost_line_of_the_users_own_files_is_found(tmp_path, output, expected):
    for name in ("train.py", "run.sh", "a/b.py", "env/site-packages/c.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = find_failing_line(output.format(tmp_path), tmp_path)
    assert (found and f"{found.file}:{found.line}") == expected
