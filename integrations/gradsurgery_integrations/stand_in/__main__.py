"""`python -m gradsurgery_integrations.stand_in SCRIPT [ARGUMENTS]`."""

import argparse
import runpy
import sys
from pathlib import Path

from gradsurgery_integrations.stand_in.modules import install


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m gradsurgery_integrations.stand_in",
        description="Run a script of Inria's 3DGS repo, or of a fork, on the CPU.",
    )
    parser.add_argument("script", type=Path, help="such as train.py or render.py")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    given = parser.parse_args()
    if not given.script.is_file():
        parser.error(f"there is no file {given.script}")
    install()
    sys.argv = [str(given.script), *given.arguments]
    sys.path.insert(0, str(given.script.resolve().parent))
    runpy.run_path(str(given.script), run_name="__main__")


if __name__ == "__main__":
    main()
