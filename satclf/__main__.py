"""`python -m satclf`, which is the `satclf` command."""

import sys

from satclf.cli import run_process

if __name__ == "__main__":
    sys.exit(run_process())
