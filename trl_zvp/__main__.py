"""`python -m trl_zvp`, which `accelerate launch -m trl_zvp` needs."""

import sys

from trl_zvp.cli import main

if __name__ == "__main__":
    sys.exit(main())
