"""Pushes a result to a model repository on the Hugging Face Hub."""

import glob
from collections.abc import Iterable, Mapping
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from orchestrator.base.errors import OrchestrateError
from orchestrator.base.masking import Masker
from orchestrator.store.hub import hub_api, hub_token
from orchestrator.store.manifests import files_in

# Left from an earlier push, these would be loaded in place of the new weights. The repository's history keeps them.
_REPLACED = ["adapter_config.json", "adapter_model.*", "adapter/*", "config.json", "model*.safetensors*"]


class PushRefused(OrchestrateError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem
        self.fix = fix


def files_with_secrets(folder: Path, masker: Masker) -> tuple[str, ...]:
    return tuple(name for name, path in files_in(folder).items() if masker.finds_a_secret_in(path))


def push(
    folder: Path, repo: str, environment: Mapping[str, str], *, private: bool, message: str, withheld: Iterable[str]
) -> str:
    """Returns the repository's address. Pushing the same files again changes nothing."""
    repo, api = check_access(repo, environment, private=private), hub_api(environment)
    try:
        url = api.create_repo(repo, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message=message,
            delete_patterns=_REPLACED,
            ignore_patterns=list(map(glob.escape, withheld)),
        )
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        raise _refusal(error, environment) from None
    return str(url)


def check_access(repo: str, environment: Mapping[str, str], *, private: bool) -> str:
    """The repository's full name. Raises `PushRefused` for whatever shows that a push would fail, or go too far."""
    if not hub_token(environment):
        raise PushRefused("there is no Hugging Face token", "export HF_TOKEN with a token that may write")
    api = hub_api(environment)
    try:
        user = api.whoami()
        repo = repo if "/" in repo else f"{user['name']}/{repo}"
        is_private = _is_private(api, repo)
    except Exception as error:
        raise _refusal(error, environment) from None
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise PushRefused("the Hugging Face token may only read", "export HF_TOKEN with a token that may write")
    # A fine-grained token may not show its owner's organisations.
    hides_them = user.get("auth", {}).get("accessToken", {}).get("role") == "fineGrained"
    owners = [user["name"], *(each["name"] for each in user.get("orgs", ()))]
    if not hides_them and repo.partition("/")[0].casefold() not in map(str.casefold, owners):
        raise PushRefused(f"the token's account is no member of {repo.partition('/')[0]}", f"push to {owners[0]}/NAME")
    if private and is_private is False:
        raise PushRefused(f"{repo} is public", "choose another repository, or set output.private: false")
    return repo


def _is_private(api: HfApi, repo: str) -> bool | None:
    try:
        return bool(api.repo_info(repo).private)
    except RepositoryNotFoundError:
        return None


def _refusal(error: Exception, environment: Mapping[str, str]) -> PushRefused:
    said = " ".join(Masker(environment)(str(error)).split())[:400] or type(error).__name__
    return PushRefused(f"the Hub answered: {said}", "check your connection, and that HF_TOKEN may write there")
