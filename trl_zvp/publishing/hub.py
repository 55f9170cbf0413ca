"""Publishing on the Hugging Face Hub."""

from pathlib import Path
from typing import Any, Self

from huggingface_hub import HfApi, get_token

from trl_zvp.errors import InputError
from trl_zvp.publishing.card import add_results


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


def push_run(run: str | Path, hub_model_id: str, *, private: bool | None = None, token: str | None = None) -> str:
    """Publish the model or adapter saved in the folder `run`, with its evaluation results. Returns the commit's URL."""
    run = Path(run)
    if not (run / "README.md").is_file() or not any(run.glob("*.safetensors")):
        raise InputError(f"{run} lacks a model or its card. `trl-zvp train` and `trainer.save_model()` write both.")
    require_token(token)
    add_results(run, {}, with_stored=True)
    api = HfApi(token=token)
    repo_id = api.create_repo(hub_model_id, private=private, exist_ok=True).repo_id
    return api.upload_folder(repo_id=repo_id, folder_path=run, ignore_patterns=["_*", "checkpoint-*"]).commit_url
