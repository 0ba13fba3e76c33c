import base64
import json
import subprocess
import sys
from urllib.parse import quote, quote_plus

import pytest

from orchestrator.base.masking import MASK, Masker

SECRET = 'pl@nted/sec ret+1"?'


@pytest.mark.parametrize("spell", [str, quote, quote_plus, lambda text: quote(text, safe=""), json.dumps])
def test_a_secret_is_masked_however_it_is_escaped(spell):
    assert Masker({"MINE": SECRET}, ["MINE"])(f"<{spell(SECRET)}>").replace('"', "") == f"<{MASK}>"


@pytest.mark.parametrize("secret", ["planted$1", "planted'1", "planted\\'\"é`1"])
@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-c", "export -p; set"],
        ["sh", "-c", "export -p"],
        [sys.executable, "-Ic", "import os; print(os.environ, ['\"' + os.environ['MINE']])"],
        [sys.executable, "-Ic", "import json, os; print(json.dumps(dict(os.environ), ensure_ascii=False))"],
    ],
    ids=["bash", "sh", "repr", "json"],
)
def test_a_secret_is_masked_in_a_listing_of_the_environment(secret, command):
    environment = {"MINE": secret, "LC_ALL": "C.UTF-8"}
    listing = subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL, encoding="utf-8")
    assert ("planted" in listing, "planted" in Masker(environment, ["MINE"])(listing)) == (True, False)


@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_secret_is_masked_in_base64_wherever_it_begins(user, encode):
    masked = Masker({"API_KEY": SECRET})(encode(f"{user}{SECRET}".encode()).decode())
    assert (MASK in masked, len(masked) <= len(user) * 4 / 3 + 9) == (True, True)


@pytest.mark.parametrize(
    "value",
    ["postgres://me:hunter%402@db/rows", '{"user": "me", "auth": {"password": "hunter@2"}}'],
    ids=["url", "json"],
)
def test_the_password_inside_a_listed_value_is_masked_by_itself(value):
    assert Masker({"MINE": value}, ["MINE"])("me with hunter@2") == f"me with {MASK}"


def test_a_secret_is_found_across_the_blocks_of_a_file_and_a_path_or_a_word_is_none(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.base.masking.BLOCK_BYTES", 7)
    masker = Masker({"A_KEY": SECRET, "SORT_KEY": "created_at", "SSH_KEY": "/home/someone/.ssh/id_rsa"})
    for text, is_found in ((f"a{SECRET}b", True), ("created_at /home/someone/.ssh/id_rsa", False)):
        (tmp_path / "file").write_text(text)
        assert masker.finds_a_secret_in(tmp_path / "file") == is_found
