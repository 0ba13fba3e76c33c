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
_REPLACED += ["gguf/model-*.gguf", "gguf/Modelfile"]


class PushRefused(OrchestrateError):
    """The Hub has refused a push, or would."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem
        self.fix = fix


def files_with_secrets(folder: Path, masker: Masker) -> tuple[str, ...]:
    """Name the files in `folder` that hold one of the masker's secrets."""
    return tuple(name for name, path in files_in(folder).items() if masker.finds_a_secret_in(path))


def push(
    folder: Path, repo: str, environment: Mapping[str, str], *, private: bool, message: str, withheld: Iterable[str]
) -> str:
    """Upload all of `folder` but the `withheld` files, and return the repository's address.

    Pushing the same files again changes nothing.
    """
    repo = check_access(repo, environment, private=private)
    api = hub_api(environment)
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
    """Check that the token may push to a repository, and return the repository's full name.

    Raises `PushRefused` for whatever shows that a push would fail, or would make a private result public.
    """
    if not hub_token(environment):
        raise PushRefused("there is no Hugging Face token", "export HF_TOKEN with a token that may write")
    api = hub_api(environment)
    try:
        user = api.whoami()
        if "/" not in repo:
            repo = f"{user['name']}/{repo}"
        is_public = _exists_in_public(api, repo)
    except Exception as error:
        raise _refusal(error, environment) from None
    role = user.get("auth", {}).get("accessToken", {}).get("role")
    if role == "read":
        raise PushRefused("the Hugging Face token may only read", "export HF_TOKEN with a token that may write")
    namespace = repo.partition("/")[0]
    own_namespaces = [user["name"], *(organisation["name"] for organisation in user.get("orgs", ()))]
    # A fine-grained token may not show its owner's organisations.
    if role != "fineGrained" and namespace.casefold() not in map(str.casefold, own_namespaces):
        raise PushRefused(f"the token's account is no member of {namespace}", f"push to {user['name']}/NAME")
    if private and is_public:
        raise PushRefused(f"{repo} is public", "choose another repository, or set output.private: false")
    return repo


def _exists_in_public(api: HfApi, repo: str) -> bool:
    try:
        return not api.repo_info(repo).private
    except RepositoryNotFoundError:
        return False


def _refusal(error: Exception, environment: Mapping[str, str]) -> PushRefused:
    answer = " ".join(Masker(environment)(str(error)).split())[:400] or type(error).__name__
    return PushRefused(f"the Hub answered: {answer}", "check your connection, and that HF_TOKEN may write there")
