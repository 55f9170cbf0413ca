"""The grading process: one JSON request a line in, one JSON verdict a line out."""

import contextlib
import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time

MEMORY_CAP_BYTES = 2 << 30


def _limit_self(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    if sys.platform == "linux":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        cap = MEMORY_CAP_BYTES if hard == resource.RLIM_INFINITY else min(hard, MEMORY_CAP_BYTES)
        resource.setrlimit(resource.RLIMIT_AS, (cap, hard))

    def leave_with_parent() -> None:
        # End of input isn't enough: a forked data loader can hold the pipe open.
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()


def main() -> None:
    """Answer `[gold, parts, seconds]` with `true`, `false`, or `null` where the answer is too much to grade."""
    _limit_self(parent=os.getppid())
    logging.disable()
    replies, sys.stdout = sys.stdout, sys.stderr  # a library's print must not be taken for a reply
    from trl_zvp.grading.compare import is_equivalent

    is_equivalent(r"\frac{1}{2}", ["0.5"])  # the parser's first use is slow, and shouldn't count against an answer
    print("true", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            gold, parts, seconds = json.loads(line)
            # Ends the process even inside one huge multiplication, where no Python code runs, and with no parent left.
            faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)
            verdict = None
            with contextlib.suppress(Exception):
                verdict = is_equivalent(gold, parts)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main()
