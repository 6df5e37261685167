import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradsurgery_integrations.runs.lock import locked

HOLD = """
import pathlib, sys
from gradsurgery_integrations.runs.lock import locked
with locked(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    input()
"""


def enter(out):
    with locked(out):
        return out.is_dir()


def test_a_folder_is_refused_while_another_process_holds_it_and_free_once_that_is_killed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "out")
    command = [sys.executable, "-c", HOLD, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline().strip() == b"held"
        for name in ("out", "link", "out"):
            with pytest.raises(OSError, match="another run is using"):
                enter(tmp_path / name)
        holder.kill()
    assert enter(tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_it_nests_within_a_thread_only_and_leaves_no_trace(tmp_path):
    out = tmp_path / "a" / "b"
    with locked(out), ThreadPoolExecutor(1) as other:
        assert enter(out)
        with pytest.raises(OSError, match="another run is using"):
            other.submit(enter, out).result()
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks_can_be_used(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert enter(tmp_path)
    assert "has no locks" in caplog.text
