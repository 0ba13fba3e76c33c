"""Keeps secrets out of what is logged, stored or published."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
BLOCK_BYTES = 2**22
SHORTEST_START = 4
"""Fewer of a secret's first letters say nothing, and would be found by chance."""

_LOOKS_SECRET = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|KEY_ID)$", re.IGNORECASE)
_SPECIAL_TOKEN = re.compile(r"(^|\.)(bos|eos|pad|unk)_token$")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")
_URL_TOKEN = re.compile(r"(?<=://)[\w-]{16,}(?=[:@][^\s/]*(?<=@))")
"""A token in the place of a user's name."""
_NAMED_SECRET = re.compile(
    r"""((?:(?<![\w-])--[\w-]*(?:token|secret|passwd|password|key) +|"""
    r"""(?:token|secret|passwd|password|key|signature|[?&]sig)=|bearer +))"""
    r"""(?!["']?\$|--)(?:"[^"]*"|'[^']*'|[^\s"'&]+)""",
    re.IGNORECASE,
)
_PATH_OR_PUNCTUATION = re.compile(r"[~/][\w./-]*|\W*")
# Each begins with fixed letters, which makes the search fast. Issuers mark their keys so that they can be found.
_KEY_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)+[\w+/:-]{8}",
        r"hf_[A-Za-z0-9]{34}(?![A-Za-z0-9])",
        r"gh[opsu]_[A-Za-z0-9]{36}",
        r"github_pat_\w{50}",
        r"AKIA(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}(?![A-Za-z0-9])",
        r"rpa_[A-Za-z0-9]{40}",
        r"sk-(?:proj|ant)-[\w-]{32}",
        r"team_key: *[\"']?[\w+/-]{24}",
    )
]
_CREDENTIAL_FILES = (
    *(".env", ".env.*", "*.env", ".envrc", ".netrc", "_netrc", ".git-credentials", ".npmrc", ".pypirc", ".pgpass"),
    *("huggingface/token", ".huggingface/token", "stored_tokens", "kaggle.json", "credentials", "credentials.json"),
    *("id_dsa", "id_ecdsa", "id_ed25519", "id_rsa", "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk", "*.tfstate"),
)
_CREDENTIAL_FOLDERS = (
    ".aws",
    ".azure",
    ".docker",
    ".gnupg",
    ".kube",
    ".runpod",
    ".ssh",
    ".config/gcloud",
    ".config/gh",
)


def is_named_as_credentials(relative: PurePath, *, is_folder: bool = False, also: Iterable[str] = ()) -> bool:
    """Whether a path has the name of a file of credentials, or lies in a folder of them.

    `also` has more such names, each of a file or of a folder.
    """
    path = PurePath(str(relative).lower())
    folders = [path, *path.parents] if is_folder else path.parents
    if any(part.match(name.lower()) for name in also for part in (path, *path.parents)):
        return True
    if any(folder.match(pattern) for folder in folders for pattern in _CREDENTIAL_FOLDERS):
        return True
    return not is_folder and any(map(path.match, _CREDENTIAL_FILES))


def looks_secret(name: str) -> bool:
    """Whether a variable's name marks its value as secret, such as `HF_TOKEN`."""
    return bool(_LOOKS_SECRET.search(name))


def has_a_url_password(text: str) -> bool:
    """Whether the text holds a URL with a password. A shell's or a format string's placeholder is not one."""
    return any(not re.match(r"""["']?[$%{<*]""", password) for password in _URL_PASSWORD.findall(text))


class Masker:
    """Hides the values of the named variables, and of any others whose names mark them as secret.

    It also knows the password inside a URL or JSON among those values, and each one quoted, URL-encoded or in base64.
    """

    def __init__(self, environment: Mapping[str, str], names: Iterable[str] = ()) -> None:
        named = set(names)
        masked: set[str] = set()
        searched: set[str] = set()
        for name, value in environment.items():
            # Masking very short values would only garble the text, and a search would find a short one by chance.
            min_masked_length, min_searched_length = (4, 8) if name in named else (8, 16)
            is_secret = name in named or looks_secret(name)
            secrets = _secrets_in(value) if is_secret else _URL_PASSWORD.findall(value)
            for secret in secrets:
                if len(secret) >= min_masked_length:
                    masked |= _spellings(secret)
                if len(secret) >= min_searched_length and not _PATH_OR_PUNCTUATION.fullmatch(secret):
                    searched |= _spellings(secret)
        self._masked = sorted(masked, key=len, reverse=True)
        self._own_searched = searched

    @property
    def _searched(self) -> list[str]:
        return [spelling for masker in (self, *_LATER) for spelling in masker._own_searched]

    def __call__(self, text: str) -> str:
        for masker in (*_LATER, self):
            for spelling in masker._masked:
                text = text.replace(spelling, MASK)
        return text

    def setting(self, key: str, text: str) -> str:
        """Hide what may be a secret in a setting's value: also by its key or its shape, or an option's name in it.

        A job with one of this computer's secrets is refused, but whoever shows a job may not be who launched it.
        """
        text = _NAMED_SECRET.sub(rf"\1{MASK}", self(text))
        text = _URL_PASSWORD.sub(lambda url: url[0].removesuffix(f"{url[1]}@") + f"{MASK}@", text)
        text = _URL_TOKEN.sub(MASK, text)
        is_named_so = looks_secret(key) and not _SPECIAL_TOKEN.search(key)
        return MASK if is_named_so or self.finds_a_secret(text) else text

    def cut_off(self, text: str) -> str:
        """Mask a text that was cut off, and so may end in the start of a secret."""
        text = self(text)
        spellings = [spelling for masker in (*_LATER, self) for spelling in masker._masked]
        longest = min(max(map(len, spellings), default=0), len(text))
        for length in range(longest, SHORTEST_START - 1, -1):
            if any(spelling.startswith(text[-length:]) for spelling in spellings):
                return text[:-length] + MASK
        return text

    def finds_a_secret(self, text: str) -> bool:
        """Whether the text holds one of these secrets, or something shaped like a private key or a well-known token."""
        if any(spelling in text for spelling in self._searched):
            return True
        return any(shape.search(text) for shape in _KEY_SHAPES)

    def finds_a_secret_in(self, path: Path) -> bool:
        """Whether a file holds a secret. Of a safetensors file only the start is read, where its header is."""
        overlap = max(map(len, self._searched), default=0) + 200
        with path.open(encoding="utf-8", errors="ignore", newline="") as file:
            text = ""
            while block := file.read(BLOCK_BYTES):
                # Without the zeros, UTF-16 reads as ASCII does.
                text = text[-overlap:] + block.replace("\0", "")
                if self.finds_a_secret(text):
                    return True
                if path.suffix == ".safetensors":
                    break
        return False


_LATER: list[Masker] = []


def mask_from_now_on(variables: Mapping[str, str]) -> None:
    """Have every masker of this process, old or new, also hide the secrets among variables that have come later."""
    _LATER.append(Masker(variables))


def _secrets_in(value: str) -> list[str]:
    """List the secrets in a variable's value. Text is masked line by line, so each line counts as one."""
    inner = list(_URL_PASSWORD.findall(value))
    with suppress(ValueError, RecursionError):
        inner += _secret_fields(json.loads(value))
    return [line.strip() for text in (value, *inner, *map(unquote, inner)) for line in text.splitlines()]


def _secret_fields(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _secret_fields(child, key)
    elif isinstance(value, list):
        for child in value:
            yield from _secret_fields(child, name)
    elif isinstance(value, str) and looks_secret(name):
        yield value
    elif isinstance(value, str):
        yield from _URL_PASSWORD.findall(value)


def _as_quoted(secret: str) -> Iterator[str]:
    """Spell a secret as JSON, Python and shells do between quotes, as in `print(os.environ)` or `export -p`."""
    yield json.dumps(secret)[1:-1]
    yield json.dumps(secret, ensure_ascii=False)[1:-1]
    yield repr(secret)[1:-1]
    # Within a longer text that has both kinds of quote.
    yield repr(f'"{secret}')[2:-1]
    yield re.sub(r'(["$`\\])', r"\\\1", secret)
    yield secret.replace("'", "'\\''")
    yield secret.replace("'", "'\"'\"'")


def _spellings(secret: str) -> set[str]:
    raw = secret.encode(errors="replace")
    spellings = {secret, quote(raw), quote(raw, safe=""), quote_plus(raw), *_as_quoted(secret)}
    if len(raw) < 8:
        return spellings
    # Inside longer text, such as `user:password`, base64 spells it in one of three ways. The letters at the ends vary.
    for offset, varying_letters in enumerate((0, 2, 3)):
        whole = base64.b64encode(bytes(offset) + raw).decode()
        inner = whole[varying_letters : (offset + len(raw)) * 4 // 3]
        spellings |= {inner, inner.replace("+", "-").replace("/", "_")}
    return spellings
