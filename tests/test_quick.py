"""quick.txt, the list of tests that `make quick` runs, stays valid and reaches every area."""

import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent


def test_every_entry_names_a_test():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "@tests/quick.txt"]
    done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_folder_of_tests_has_an_entry():
    folders = {path.parent.name for path in TESTS.glob("*/test_*.py")}
    listed = {line.split("/")[1] for line in (TESTS / "quick.txt").read_text().splitlines()}
    assert folders - {"cluster"} <= listed  # Those need root, and run under `make cluster`.
