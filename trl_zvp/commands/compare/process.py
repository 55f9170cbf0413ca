"""Run a function in a process of its own. `multiprocessing` would run an unguarded script again."""

import json
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from trl_zvp.errors import InputError


class Child:
    """Starts `call` at once. Its output goes to `log`, and it ends when this process does."""

    def __init__(self, call: Callable[[], Any], log: Path, gpu: str | None) -> None:
        self.log, self.gpu, self._scratch = log, gpu, tempfile.TemporaryDirectory()
        job = Path(self._scratch.name, "job")
        job.write_bytes(pickle.dumps((sys.path, cloudpickle.dumps(call))))
        log.parent.mkdir(parents=True, exist_ok=True)
        # A trainer with vLLM leaves these behind. Runs that shared its port would fail; TRL finds a free one for 0.
        environment = {
            k: v for k, v in os.environ.items() if k not in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "VLLM_PORT")
        }
        environment["MASTER_PORT"] = "0"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"from {__name__} import main; main()", job],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}),
            )

    def outcome(self) -> dict[str, Any]:
        """Wait for the end. Gives the call's `result`, or its `error` and whether that is about `bad_input`."""
        status, path = self.process.wait(), Path(self._scratch.name, "outcome")
        killed = {"error": f"its process ended with status {status}", "bad_input": False}
        outcome = json.loads(path.read_bytes()) if path.exists() else killed
        self.stop()
        return outcome

    def stop(self) -> None:
        with self.process, self._scratch:
            self.process.kill()


def _leave_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    job = Path(sys.argv[1])
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trl_zvp").setLevel(logging.INFO)
    try:
        sys.path[:], call = pickle.loads(job.read_bytes())
        outcome = {"result": pickle.loads(call)()}
    except (Exception, SystemExit) as error:  # argparse exits
        traceback.print_exc()
        text = (
            str(error)
            if isinstance(error, InputError)
            else " ".join("".join(traceback.format_exception_only(error)).split())
        )
        outcome = {"error": text, "bad_input": isinstance(error, InputError)}
    job.with_name("outcome").write_text(json.dumps(outcome))
