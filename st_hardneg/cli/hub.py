"""Uploading a trained model to the Hugging Face Hub."""

import shlex
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from st_hardneg.cli.manifest import HELD_OUT_DIRECTORY_NAME, TRAINING_KEYS_FILE_NAME

PRIVATE_PATTERNS = [f"{HELD_OUT_DIRECTORY_NAME}/*", TRAINING_KEYS_FILE_NAME]  # the user's data, never uploaded
_TOKEN_ADVICE = "Run `hf auth login`, or set HF_TOKEN."


def create_model_repo(name: str, private: bool) -> str:
    """Create the repo `name` unless it exists, and return its full id. With `private`, reject a public repo."""
    if get_token() is None:
        raise PermissionError(f"--push-to-hub needs a token with write access. {_TOKEN_ADVICE}")
    api = HfApi()
    try:
        # With exist_ok, create_repo succeeds for any existing repo that the token can read.
        repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
        api.auth_check(repo_id, write=True)
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        raise PermissionError(f"The token has no write access to {name}. {_TOKEN_ADVICE}\n{error}") from error
    if private and not api.model_info(repo_id).private:
        raise PermissionError(
            f"{repo_id} exists and is public, and the model card quotes some training rows. "
            "Add --public to push there, or choose another --push-to-hub."
        )
    return repo_id


def upload_model(repo_id: str, directory: Path) -> None:
    """Upload the model in `directory` to `repo_id`, without the files in `PRIVATE_PATTERNS`."""
    try:
        commit = HfApi().upload_folder(
            repo_id=repo_id, folder_path=directory, commit_message="Upload the model", ignore_patterns=PRIVATE_PATTERNS
        )
    except Exception as error:
        exclusions = [argument for pattern in PRIVATE_PATTERNS for argument in ("--exclude", pattern)]
        advice = f"Retry with: {shlex.join(['hf', 'upload', repo_id, str(directory), '.', *exclusions])}"
        raise ConnectionError(f"The model is saved, but its upload failed: {error}\n{advice}") from error
    print(f"Pushed {commit.commit_url}")
