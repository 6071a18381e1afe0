"""Uploading a recipe to the Hugging Face Hub."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError

from st_hardneg.config.recipe_card import choose_card_name
from st_hardneg.config.recipe_yaml import RECIPE_FILE_NAME


def upload_recipe(
    text: str, render_card: Callable[[str], str], repo_id: str, private: bool | None, token: str | None, **options: Any
) -> str:
    """Commit the YAML `text` and `render_card(full repo id)`, creating any repo or branch; return the commit's URL."""
    api, revision = HfApi(token=token), options.get("revision")
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    try:
        readme_path = Path(api.hf_hub_download(repo_id, "README.md", revision=revision))
    except RemoteEntryNotFoundError:
        readme_path = None
    files = {RECIPE_FILE_NAME: text, choose_card_name(readme_path): render_card(repo_id)}
    operations = [CommitOperationAdd(name, content.encode()) for name, content in files.items()]
    options.setdefault("commit_message", "Upload a hard-negative recipe")
    return api.create_commit(repo_id, operations, **options).commit_url
