"""The commands on a console, and in a locale, that know only ASCII."""

import json
import os
import subprocess
import sys

from gradsurgery_integrations.cli import COMMANDS
from tests.integrations.training.tiny_scene import write_scene

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
RUN_ALL = """
import contextlib, json, sys
from gradsurgery_integrations.cli import main

for command in json.loads(sys.argv[1]):
    with contextlib.suppress(SystemExit):
        assert main(command) == 0, command
        continue
    assert "--help" in command, command
"""


def test_every_command_prints_and_writes_with_names_that_the_console_lacks(tmp_path):
    write_scene(tmp_path / "straße")
    short = "--renders 2 --device cpu --score-grouping näh=*0.*,fern=*"
    commands = [
        *(f"{name} --help" for name in COMMANDS),
        "cameras straße --plot plän.png",
        f"train straße --out läuft --evaluations 1 {short}",
        f"compare straße --out größe --recipes vanilla two_view --seeds 2 {short}",
        "eval läuft --lpips none",
        "render läuft --out bilder-ü",
        "export läuft --out süß.spz",
    ]
    arguments = json.dumps([command.split() for command in commands], ensure_ascii=False)
    result = subprocess.run(
        [sys.executable, "-c", RUN_ALL, arguments],
        env={**os.environ, **ASCII_LOCALE, "PYTHONIOENCODING": "ascii"},
        cwd=tmp_path,
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    assert " +/- " in result.stdout.decode("ascii")
    assert "±" in (tmp_path / "größe/comparison.html").read_text(encoding="utf-8")
    assert (tmp_path / "süß.spz").is_file()
