"""The programs of docs/upstream, against this package only."""

import contextlib
import io
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
from ranks import run_ranks

import deepspeed.runtime.engine  # noqa: F401  (imported once here, not in every rank)

FOLDER = Path(__file__).parents[1] / "docs/upstream"
runner = runpy.run_path(str(FOLDER / "run.py"))
REPORTS = runner["reports"]()
each_report = pytest.mark.parametrize("report", REPORTS, ids=lambda report: report.path.stem)


@pytest.mark.skipif(os.environ["DS_ACCELERATOR"] != "cpu", reason="the reports are written for CPU ranks")
@each_report
def test_this_package_gives_the_expected_result(report):
    def main():
        with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as end:
            runpy.run_path(str(report.path), run_name="__main__")
        return end.value.code, output.getvalue()

    statuses, outputs = zip(*run_ranks(main, world=report.ranks or 1, start=False), strict=True)
    assert not any(statuses) and report.verdict(0, outputs[0]) == "right", (statuses, outputs)


@each_report
def test_a_report_is_complete(report):
    text = report.path.read_text()
    assert re.search(r"^Fault: `.+` in\s`deepspeed/\S+\.py`", text, re.MULTILINE) and "\nFix: " in text
    assert re.search(rf"^Run: .* {report.path.name}$", text, re.MULTILINE)


@each_report
def test_an_issue_has_the_whole_report_and_its_program(report, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["run.py", report.path.stem, "--issue"])
    assert runner["main"]() == 0
    issue = capsys.readouterr().out
    _, docstring, program = report.path.read_text().split('"""', 2)
    assert issue.startswith(f"[BUG] {report.title}\n") and f"```python\n{program.strip()}\n```" in issue
    for part in re.split(r"\n\n|^(?:Kind|Run|Expected|Actual|Fault|Fix): ", docstring, flags=re.MULTILINE):
        assert " ".join(part.split()) in issue


@each_report
def test_only_the_recorded_result_counts_as_the_fault(report):
    printed = lambda actual: f"a log line\nexpected: {report.expected}\nactual: {actual}\n"
    assert report.verdict(1, printed(report.actual)) == "fault"
    assert report.verdict(1, printed("ImportError()")) == "other failure"
    assert report.verdict(1, printed(report.expected)) == "other failure"
    assert report.verdict(1, "Traceback (most recent call last):\n") == "other failure"
    assert report.verdict(0, "") == "other failure"
    assert report.verdict(None, printed(report.actual)) == "timed out"
    assert report.verdict(1, "cannot run here: no libaio\n") == "cannot run here"


def test_the_index_lists_each_report_under_its_kind_and_the_worst_kind_first():
    listed = []
    for section in (FOLDER / "README.md").read_text().split("\n## "):
        kind = section.splitlines()[0].lower()
        listed += [(kind, *row) for row in re.findall(r"^\| \[\w+\]\((\w+\.py)\) \| (.+) \|$", section, re.MULTILINE)]
    assert sorted(listed) == sorted((report.kind, report.path.name, report.title) for report in REPORTS)
    assert [kind for kind, *_ in listed] == [report.kind for report in REPORTS]
