"""An agent's task: look up a vault's code, then open it. Run this file to write the problems, then see vault.yaml."""

import json
import zlib
from pathlib import Path
from typing import Any


def lookup(owner: str) -> str:
    """Look up the code of a vault.

    Args:
        owner: The name of the vault's owner.
    """
    return f"{zlib.crc32(owner.encode()) % 10_000:04d}"


class Vault:
    """TRL keeps an instance for each episode in a batch. Its public methods, but for these two, become tools."""

    def reset(self, owner: str, **_: Any) -> str:
        """Start an episode from a row of the data. The text that it returns is added to the prompt."""
        self._code, self._tries, self._is_open = lookup(owner), 1, False
        return " You have one try."

    def get_reward(self) -> float:
        return float(self._is_open)

    def unlock(self, code: str) -> str:
        """Try a code on the vault.

        Args:
            code: Four digits.
        """
        self._is_open |= self._tries > 0 and str(code) == self._code
        self._tries -= 1
        return "The vault is open." if self._is_open else "The vault stays shut."


if __name__ == "__main__":
    rows = [{"owner": f"{name}{number}"} for number in range(100) for name in ("ada", "bo", "cy", "di", "ed")]
    Path("runs").mkdir(exist_ok=True)
    for split, part in {"train": rows[100:], "test": rows[:100]}.items():
        Path(f"runs/vault_{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
