"""Publishing on the Hugging Face Hub."""

import fnmatch
import json
import logging
import shutil
import tempfile
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi, ModelCard, get_token
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from trl_zvp.errors import InputError, warn
from trl_zvp.publishing import card, scores
from trl_zvp.publishing.contents import Files, model_files
from trl_zvp.redaction import next_command
from trl_zvp.store.saved_models import MODEL_FILES, weight_files

logger = logging.getLogger(__name__)

_PAUSES = (2, 10, 30)  # seconds before each further try of a commit


def require_token(token: str | None) -> None:
    """Raise unless a token is given, or the Hub client has one."""
    if not (token or get_token()):
        raise InputError("Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


def require_private(repo_id: str, token: str | None) -> None:
    """Creating a repository that exists leaves its visibility as it is."""
    if not HfApi(token=token).repo_info(repo_id).private:
        raise InputError(
            f"{repo_id} already exists and is public, so nothing was uploaded. Make it private in its settings on the "
            "Hub, or choose another name."
        )


def upload(files: Files, repo_id: str, token: str | None, message: str, revision: str | None = None) -> CommitInfo:
    """Make these files the repository's model. A failure that may pass is tried again."""
    _announce(files, f"Uploading to {repo_id}")
    if (config := files.get("adapter_config.json")) and _base_of(config) == repo_id:
        raise InputError(f"{repo_id} is this adapter's base model, which the adapter would replace. Use another name.")
    for pause in _PAUSES:
        try:
            return _commit(files, repo_id, token, message, revision)
        except Exception as error:
            if not _may_pass(error):
                raise
            logger.warning("The upload failed (%s). Trying again in %d seconds.", type(error).__name__, pause)
            time.sleep(pause)
    return _commit(files, repo_id, token, message, revision)


def upload_in_background(
    files: Files, repo_id: str, token: str | None, message: str, revision: str | None
) -> Future[CommitInfo]:
    """From copies, since training may delete the originals."""
    beside = next(source for source in files.values() if isinstance(source, Path)).parents[1]
    stage, copies = tempfile.TemporaryDirectory(prefix="_upload", dir=beside), dict(files)
    for number, (name, source) in enumerate(files.items()):
        if isinstance(source, Path):
            copies[name] = Path(shutil.copy(source, Path(stage.name, str(number))))
    job = HfApi().run_as_future(upload, copies, repo_id, token, message, revision)
    job.add_done_callback(lambda _: stage.cleanup())
    return job


def _base_of(config: Path | bytes) -> str | None:
    return json.loads(config if isinstance(config, bytes) else config.read_bytes())["base_model_name_or_path"]


def _commit(files: Files, repo_id: str, token: str | None, message: str, revision: str | None) -> CommitInfo:
    """What is left of an earlier model goes: transformers would apply an old adapter to the merged weights again."""
    api, present = HfApi(token=token), []
    with suppress(OfflineModeIsEnabled):  # the commit says so
        present = api.list_repo_files(repo_id, revision=revision)
    stale: set[str] = set()
    for pattern in MODEL_FILES:
        stale.update(name for name in fnmatch.filter(present, pattern) if name.count("/") == pattern.count("/"))
    deletions = [CommitOperationDelete(name) for name in sorted(stale - files.keys())]
    additions = [CommitOperationAdd(name, source) for name, source in files.items()]
    return api.create_commit(repo_id, [*deletions, *additions], commit_message=message, revision=revision)


def _may_pass(error: Exception) -> bool:
    """A busy server, another commit at the same time, or a broken connection in whichever library the client uses."""
    status = getattr(getattr(error, "response", None), "status_code", 0)
    is_disconnected = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return status in (408, 409, 412, 429) or status >= 500 or is_disconnected


def _announce(files: Files, heading: str) -> None:
    print(f"{heading}:")
    for name, source in files.items():
        print(f"  {name} ({len(source) if isinstance(source, bytes) else source.stat().st_size:,} bytes)")
    if (config := files.get("adapter_config.json")) and _base_of(config) is None:
        warn("The adapter's base model isn't on the Hub, so others can't load it. `trl-zvp export` merges the two.")


def push_run(
    run: str | Path, hub_model_id: str, *, private: bool | None = None, token: str | None = None, dry_run: bool = False
) -> str:
    """Publish the model or adapter saved in the folder `run`, with its evaluation results. Returns the commit's URL.

    With `dry_run`, it only prints the files that it would upload.
    """
    run = Path(run)
    if not (run / "README.md").is_file() or not weight_files(run):
        raise InputError(f"{run} lacks a model or its card. `trl-zvp train` and `trainer.save_model()` write both.")
    try:
        validate_repo_id(hub_model_id)
    except ValueError as error:
        raise InputError(str(error)) from error
    model_card = ModelCard.load(run / "README.md")
    scores.set_scores(model_card, scores.of_folder(run))
    if not dry_run:
        require_token(token)
        hub_model_id = HfApi(token=token).create_repo(hub_model_id, private=private, exist_ok=True).repo_id
        if private:
            require_private(hub_model_id, token)
    card.address(model_card, hub_model_id, hub_model_id.rpartition("/")[2])
    if dry_run:
        _announce(model_files(run, model_card), f"A push would upload to {hub_model_id}")
        logger.info("Nothing was uploaded. Next, run this again without --dry_run.")
        return "nothing, as this was a dry run"
    url = upload(model_files(run, model_card), hub_model_id, token, "Upload the model").commit_url
    logger.info("Pushed %s\n%s", url, next_for_model(run, hub_model_id))
    return url


def next_for_model(run: Path, published_as: str | None = None) -> str:
    """An adapter is merged, a plain model is published, and a published one is served."""
    if any(path.name.startswith("adapter_") for path in weight_files(run)):
        place, count = run / "merged", 1
        while place.exists():  # an export replaces no other
            count += 1
            place = run / f"merged-{count}"
        return next_command("export", run, "--output_dir", place)
    if published_as:
        return f"Next: vllm serve {published_as}"
    return next_command("push", run, "--hub_model_id", "USER/NAME")
