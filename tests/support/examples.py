"""Runs the programs of examples/ as a user would."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "examples"


def run(name, *arguments, typed=""):
    done = subprocess.run(
        [sys.executable, FOLDER / name, *map(str, arguments)], input=typed, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
