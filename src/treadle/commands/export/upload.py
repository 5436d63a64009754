"""Uploads an export to the Hugging Face hub, and never to a public repository unless the user has asked for that."""

import logging
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import HfApi

from treadle.errors import TreadleError, first_line, require

logger = logging.getLogger(__name__)


def upload(files: Sequence[Path], folder: Path, repository: str, *, public: bool) -> None:
    """Upload these files of `folder` in one commit. A repository that does not exist yet is created."""
    hub = HfApi()
    names = [file.relative_to(folder).as_posix() for file in files]
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        may_upload = public or hub.model_info(address.repo_id).private
        if may_upload:
            hub.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=names)
    except Exception as error:  # The hub's client raises errors of many kinds.
        raise TreadleError(
            f"The export is in {folder}, but the upload to {repository} failed: {first_line(error)}. Log in with "
            f"`hf auth login`, and send it with `hf upload {repository} {folder}`."
        ) from None
    require(may_upload, f"The export is in {folder}, but was not uploaded: {repository} is public. Pass --public true.")
    logger.info("Uploaded to %s.", address)
