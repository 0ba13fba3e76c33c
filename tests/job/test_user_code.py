import subprocess

import pytest

import orchestrator
from orchestrator.job import work_folder
from orchestrator.job.load import load_job
from orchestrator.planning.examine import examine
from tests.support.command import run
from tests.support.jobs import mistakes_of, write_job


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "job.yaml"


def code_of(job, *overrides):
    return examine(load_job(job, overrides)).code


def test_the_work_folder_is_what_git_would_take_less_secrets_and_what_is_generated(tmp_path):
    sent = ["train.py", "keep.log", "sub/a b.txt", "sub/top.bin", ".python-version"]
    left = ["a.log", "top.bin", "data/x", "sub/local.txt", ".env", "__pycache__/x.pyc", "env/pyvenv.cfg", "above.tmp"]
    left += ["out/other/orchestrate.json", "out/project/model.bin"]
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "*.tmp"})
    rules = {".gitignore": "\ufeff*.log\r\n!keep.log\r\n/top.bin\r\ndata/\r\n", "sub/.gitignore": "local.txt"}
    job = write_files(tmp_path / "project", dict.fromkeys(sent + left, "") | rules | {"job.yaml": "command: x"})
    (job.parent / "sub" / "loop").symlink_to(job.parent)
    assert set(code_of(job).files) == {*sent, *rules, "job.yaml"}


TOKEN = "hf_" + "a" * 34
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE " + "KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n"


def test_credentials_are_left_out_by_name_and_by_content_and_the_plan_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_PASSWORD", "a long and planted password")
    by_name = [".aws/credentials", ".ssh/id_ed25519", "sub/a.PEM", ".netrc", "prod.env", ".cache/huggingface/token"]
    by_content = {"t.txt": TOKEN.encode("utf-16"), "key": PRIVATE_KEY, "old.py": "x = 'a long and planted password'"}
    sent = {"job.yaml": "command: python a.py", "a.py": "", "credentials/__init__.py": "", ".gitignore": "!prod.env"}
    job = write_files(tmp_path, dict.fromkeys(by_name, "x") | by_content | sent)
    assert set(code_of(job).files) == set(sent)
    left_out = orchestrator.plan(job).sent.left_out
    assert (left_out[".aws"], left_out["t.txt"], len(left_out)) == ("credentials", "secret", 9)
    said = " ".join(run("plan", job).stdout.split())
    assert ("Sends 4 files of yours" in said, "prod.env (credentials)" in said) == (True, True)


def test_the_plan_counts_the_names_that_it_does_not_show(tmp_path):
    job = write_files(tmp_path, {"job.yaml": "command: python a.py"} | {f"{number}.py": "" for number in range(29)})
    assert "and 22 more" in " ".join(run("plan", job).stdout.split())


def test_each_providers_own_files_of_logins_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.job.work_folder.login_files", lambda: (".acme_key", ".config/Acme"))
    sent = {"job.yaml": "command: python a.py", "a.py": "", "acme/a.py": "", ".config/other": ""}
    job = write_files(tmp_path, {"sub/.acme_key": "x", ".config/Acme/key": "x"} | sent)
    assert set(code_of(job).files) == set(sent)


def test_no_link_is_followed_out_of_the_folder_or_to_credentials(tmp_path):
    write_files(tmp_path, {"outside/notes.txt": "", "outside/.env": ""})
    job = write_files(tmp_path / "project", {"job.yaml": "command: x", "real/a.txt": "", ".env": ""})
    links = {"far": "../outside", "settings": "../outside/.env", "near": "real", "innocent.txt": ".env"}
    for name, target in links.items():
        (job.parent / name).symlink_to(target)
    code = code_of(job)
    assert set(code.files) == {"job.yaml", "real/a.txt", "near/a.txt"}
    assert code.left_out == {".env": "credentials", "far": "link", "innocent.txt": "credentials", "settings": "link"}
    assert set(code_of(job, "include=far/notes.txt,.env").files) == {*code.files, "far/notes.txt", ".env"}
    for typed in ("none.txt", "../outside/notes.txt"):
        assert mistakes_of(code_of, job, f"include={typed}")[0].key == "include"


def test_what_git_ignores_in_any_way_is_left_out(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    subprocess.run(["git", "-C", tmp_path, "config", "core.excludesFile", tmp_path / "mine"], check=True)
    write_files(tmp_path, {".git/info/exclude": "private.txt\nscratch/", "mine": "*.bak"})
    files = ["private.txt", "scratch/a", "sub/a.bak", "sub/a.py"]
    job = write_files(tmp_path / "project", dict.fromkeys(files, "") | {"job.yaml": "command: x"})
    assert set(code_of(job).files) == {"job.yaml", "sub/a.py"}
    assert "scratch/a" in code_of(job, "include=scratch").files


def test_a_program_that_the_run_needs_is_refused_if_it_holds_a_secret(tmp_path):
    job = write_files(tmp_path, {"job.yaml": "command: python a.py", "a.py": "import keys", "keys.py": f"'{TOKEN}'"})
    (mistake,) = mistakes_of(code_of, job)
    assert (mistake.file, TOKEN in str(mistake)) == (str(tmp_path / "keys.py"), False)
    assert "keys.py" in code_of(job, "include=keys.py").files


@pytest.mark.parametrize(
    ("setting", "is_refused"),
    [
        ("command=python a.py --key planted-value", True),
        ("env.SETTING=planted-value", True),
        (f"setup=hf auth login --token {TOKEN}", True),
        ("env.DATABASE=postgres://me:hunter2@db/rows", True),
        ("setup=pip install git+https://me:${MINE}@host/a.git", False),
        ("command=python a.py --key $MINE --url http://host:80/a@b", False),
    ],
)
def test_a_secret_that_is_typed_into_the_job_is_refused_and_not_repeated(tmp_path, monkeypatch, setting, is_refused):
    monkeypatch.setenv("MINE", "planted-value")
    checked = orchestrator.check(write_files(tmp_path, {"job.yaml": "command: x\nsecrets: MINE"}), [setting])
    assert [finding.key for finding in checked.errors] == [setting.partition("=")[0]] * is_refused
    assert not any(secret in checked.model_dump_json() for secret in ("planted-value", TOKEN, "hunter2"))


def test_a_work_folder_that_is_too_large_or_missing_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(work_folder, "MAX_BYTES", 2**20)
    job = write_files(tmp_path, {"job.yaml": "command: x", "a.py": "", "weights/w": bytes(2**20)})
    (mistake,) = mistakes_of(code_of, job)
    assert ("more than 1 MiB" in mistake.problem, "add weights to .gitignore" in mistake.fix) == (True, True)
    assert "is not a folder" in mistakes_of(code_of, job, "workdir=nowhere")[0].problem


def test_a_reward_takes_along_what_it_imports_and_nothing_else(tmp_path):
    files = {
        "r.py": "import json, near\ndef f(): ...",
        "near.py": "from deep.a import b",
        "deep/a.py": "",
        "far.py": "",
    }
    write_files(tmp_path / "shared", files)
    code = code_of(write_job(tmp_path / "jobs", "grpo: {rewards: [Math-Answer, '..\\shared\\r.py:f']}"))
    assert set(code.files) == {"shared/r.py", "shared/near.py", "shared/deep/a.py"}
    assert code.rewards == ("math_answer", "shared/r.py:f")


@pytest.mark.parametrize(
    ("reward", "said"),
    [
        ("math_anser", "did you mean math_answer?"),
        ("r.py", "names no function"),
        ("r.py:scor", "did you mean score?"),
        ("gone.py:score", "can't be read"),
        ("broken.py:score", "broken.py:2: is not valid Python"),
    ],
)
def test_a_reward_that_cannot_be_found_is_refused(tmp_path, reward, said):
    write_files(tmp_path, {"r.py": "def score(): ...", "broken.py": "\ndef score(:"})
    (mistake,) = mistakes_of(code_of, write_job(tmp_path, f"grpo: {{rewards: ['{reward}']}}"))
    assert said in str(mistake)
