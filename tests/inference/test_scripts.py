"""The RLHF example and the generation benchmark, each on two ranks."""

import contextlib
import io
import re
import runpy
import sys
from pathlib import Path

from ranks import run_ranks

ROOT = Path(__file__).resolve().parents[2]


def output_of(script, arguments=""):
    def rank():
        sys.argv = [script, *arguments.split()]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        return output.getvalue()

    return run_ranks(rank)[0]


def test_the_reward_of_the_example_rises():
    found = re.findall(r"reward (\S+), KL (\S+),", output_of("examples/rlhf.py"))
    (first, no_drift), (last, drift) = (map(float, found[index]) for index in (0, -1))
    assert first < 0.2 and last > 0.7 and no_drift == 0 and drift > 1


def test_the_benchmark_runs():
    output = output_of("benchmarks/generation.py", "--width 8 --layers 1 --tokens 2 --repeats 1")
    assert re.findall(r"\| (.+) \| [\d.]+ \| [\d.]+ \|", output) == ["plain, fits", "plain, tight", "hybrid"]
