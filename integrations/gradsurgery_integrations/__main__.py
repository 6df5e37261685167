"""The `gradsurgery` command, as `python -m gradsurgery_integrations`."""

import sys

from gradsurgery_integrations.cli import main

if __name__ == "__main__":
    sys.exit(main())
