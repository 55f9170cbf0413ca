"""Publishing on the Hugging Face Hub."""

import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, Self

from huggingface_hub import CommitOperationAdd, HfApi, ModelCard, get_token
from huggingface_hub.utils import validate_repo_id

from trl_zvp.errors import InputError, ZVPWarning
from trl_zvp.publishing import card, scores
from trl_zvp.publishing.contents import Files, model_files
from trl_zvp.store.saved_models import weight_files


def require_token(token: str | None) -> None:
    """Raise unless a token is given, or the Hub client has one."""
    if not (token or get_token()):
        raise InputError("Pushing to the Hub needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


class _Secret(str):
    """A token that is pickled as `None`, and copied as itself."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> Self:
        return self


def keep_tokens_out_of_pickles(args: Any) -> None:
    """The Trainer pickles its arguments into `training_args.bin`, and uploads that file."""
    if args.hub_token:
        args.hub_token = _Secret(args.hub_token)
    if isinstance((args.model_init_kwargs or {}).get("token"), str):
        args.model_init_kwargs["token"] = _Secret(args.model_init_kwargs["token"])


def require_private(repo_id: str, token: str | None) -> None:
    """Creating a repository that exists leaves its visibility as it is."""
    if not HfApi(token=token).repo_info(repo_id).private:
        raise InputError(
            f"{repo_id} already exists and is public, so nothing was uploaded. Make it private in its settings on the "
            "Hub, or choose another name."
        )


def upload(files: Files, repo_id: str, token: str | None, blocking: bool = True, **commit: Any) -> Any:
    """List the files, and commit them. In the background that takes copies, as training may delete the originals."""
    _announce(files, f"Uploading to {repo_id}")
    stage = None
    if not blocking:
        beside = next(source for source in files.values() if isinstance(source, Path)).parents[1]
        stage = tempfile.TemporaryDirectory(prefix="_upload", dir=beside)
        files = {
            name: Path(shutil.copy(source, Path(stage.name, str(number)))) if isinstance(source, Path) else source
            for number, (name, source) in enumerate(files.items())
        }
    operations = [CommitOperationAdd(name, source) for name, source in files.items()]
    result = HfApi(token=token).create_commit(repo_id, operations, run_as_future=not blocking, **commit)  # type: ignore[call-overload]
    if stage:
        result.add_done_callback(lambda _: stage.cleanup())
    return result


def _announce(files: Files, heading: str) -> None:
    sizes = {
        name: len(source) if isinstance(source, bytes) else source.stat().st_size for name, source in files.items()
    }
    print(f"{heading}:", *(f"  {name} ({size:,} bytes)" for name, size in sizes.items()), sep="\n")
    if isinstance(adapter := files.get("adapter_config.json"), bytes) and b'name_or_path": null' in adapter:
        message = "The adapter's base model isn't on the Hub, so others can't load it. `trl-zvp export` merges the two."
        warnings.warn(message, ZVPWarning, stacklevel=3)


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
    scores.show(model_card, scores.of_folder(run))
    if not dry_run:
        require_token(token)
        hub_model_id = HfApi(token=token).create_repo(hub_model_id, private=private, exist_ok=True).repo_id
        if private:
            require_private(hub_model_id, token)
    card.address(model_card, hub_model_id, hub_model_id.rpartition("/")[2])
    if dry_run:
        _announce(model_files(run, model_card), f"A push would upload to {hub_model_id}")
        return "nothing, as this was a dry run"
    return upload(model_files(run, model_card), hub_model_id, token, commit_message="Upload the model").commit_url
