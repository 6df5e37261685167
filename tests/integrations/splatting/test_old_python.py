"""What an old Python gets from the parts that need a newer one."""

import subprocess
import sys

import pytest

# Only where the interpreter is not really old is its version made up.
AS_OLD = "import sys; sys.version_info = min(sys.version_info, (3, 9, 0))\n"


@pytest.mark.parametrize(
    ("code", "one_line"),
    [
        ("from gradsurgery_integrations.cli import main; sys.exit(main(['demo']))", True),
        ("import gradsurgery_integrations.training.run", False),
        ("import gradsurgery_integrations.runs.folder", False),
    ],
)
def test_the_trainer_says_which_python_it_needs(code, one_line):
    done = subprocess.run([sys.executable, "-c", AS_OLD + code], capture_output=True, text=True)
    *before, last = done.stderr.splitlines()
    assert done.returncode == 1
    assert "need Python 3.10" in last
    assert not (one_line and before)
