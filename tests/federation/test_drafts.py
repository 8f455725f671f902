"""What a process leaves when it is killed while it writes a file."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from surlon.core.files import write_atomically
from surlon_server.run_folder import claim

KILLED_WRITER = """
import os, pathlib, sys
from surlon.core.files import write_atomically
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
write_atomically(pathlib.Path(sys.argv[1]), "a long text that was never finished")
"""


def kill_while_writing(path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path]).returncode == -signal.SIGKILL
    assert any(path.parent.iterdir())


def test_the_next_writer_leaves_no_draft_of_a_killed_one(tmp_path):
    for _ in range(2):
        kill_while_writing(tmp_path / "file")
    write_atomically(tmp_path / "file", "short", private=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "short"}
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_a_run_that_was_killed_at_its_first_file_can_take_its_folder_again(tmp_path):
    kill_while_writing(tmp_path / "deployment.json")
    claim(tmp_path)


def test_writers_of_one_file_never_mix_their_texts(tmp_path):
    texts = [str(digit) * 1000 * digit for digit in range(1, 9)]

    def write_and_read(text):
        write_atomically(tmp_path / "file", text)
        return (tmp_path / "file").read_text()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, texts * 20)) <= set(texts)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
