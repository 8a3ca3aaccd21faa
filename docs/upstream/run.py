"""Runs the reports of this folder against this package and against upstream, and prints a table.

Exits 0 if this package is right in each, and upstream shows each fault as its report records it.
With --issue it runs nothing, and prints one report in Markdown, as the title and text of an issue.
"""

import argparse
import ast
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ENVIRONMENTS = {"ours": FOLDER.parents[1] / ".venv", "upstream": FOLDER.parents[1] / ".venv-peer"}
KINDS = ["silent wrong result", "lost data", "crash or hang"]
RIGHT, FAULT, UNAVAILABLE = "right", "fault", "cannot run here"

ISSUE = """\
[BUG] {title}

{summary}**Severity:** {Kind}

### To reproduce

Save this as `{name}`, and run `{Run}`. It exits with 0 only if the result is right.

```python
{program}
```

### Expected

```text
{Expected}
```

### Actual

```text
{Actual}
```

### Cause

{Fault}

### Suggested fix

{Fix}

### Environment

DeepSpeed 0.20.3, torch 2.13.0 and Python 3.11 on Linux, with CPU ranks over gloo. It was not tried on a GPU."""

# A build that is killed leaves a lock that hangs every later run, so upstream compiles first, with no time limit.
COMPILE = """
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder, ShareMemCommBuilder
for builder in ShareMemCommBuilder(), CPUAdamBuilder(), AsyncIOBuilder():
    if builder.is_compatible():
        builder.load()
"""


def fields_of(docstring):
    """The entries of a report, such as "Kind". One goes on to the next entry, or to an empty line."""
    entries = re.findall(r"^(\w+): (.*?)(?=^(?:Run|Expected|Actual): |\n\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    return {name: " ".join(value.split()) for name, value in entries}


@dataclass(frozen=True)
class Report:
    path: Path
    title: str
    kind: str
    ranks: int  # 0 for a program that needs no torchrun
    expected: str
    actual: str  # Upstream's result. A final " ..." stands for the rest of the line.

    @classmethod
    def read(cls, path):
        text = ast.get_docstring(ast.parse(path.read_text()))
        fields = fields_of(text)
        ranks = re.search(r"--nproc-per-node (\d+)", fields["Run"])
        title = text.splitlines()[0]
        return cls(path, title, fields["Kind"], int(ranks[1]) if ranks else 0, fields["Expected"], fields["Actual"])

    def as_issue(self):
        """The first line is the issue's title. Paragraphs are unwrapped, since GitHub keeps an issue's line breaks."""
        source = self.path.read_text()
        module = ast.parse(source)
        text = ast.get_docstring(module)
        paragraphs = text.partition("\nKind: ")[0].strip().split("\n\n")[1:]
        summary = "".join(" ".join(paragraph.split()) + "\n\n" for paragraph in paragraphs)
        program = "\n".join(source.splitlines()[module.body[0].end_lineno :]).strip()
        return ISSUE.format(title=self.title, summary=summary, name=self.path.name, program=program, **fields_of(text))

    def verdict(self, status, output):
        """A failure is the fault only if the program got as far as printing the result that the report records."""
        printed = dict(re.findall(r"^(expected|actual): (.*)", output, re.MULTILINE))
        if status == 0 and printed == {"expected": self.expected, "actual": self.expected}:
            return RIGHT
        if status is None:
            return "timed out"
        recorded = re.escape(self.actual.removesuffix(" ...")) + (".*" if self.actual.endswith(" ...") else "")
        if status != 0 and re.fullmatch(recorded, printed.get("actual", "")):
            return FAULT
        return UNAVAILABLE if f"{UNAVAILABLE}: " in output else "other failure"


def reports():
    found = [Report.read(path) for path in sorted(FOLDER.glob("*.py")) if path.name != "run.py"]
    return sorted(found, key=lambda report: KINDS.index(report.kind))


def variables(environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    path = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return {"GLOO_SOCKET_IFNAME": "lo", **inherited, "PATH": path, **cpu}


def stop(process):
    """Ends the process group that was made for this run. SIGTERM comes first, for torchrun to stop its ranks."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(45)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run(report, environment, timeout):
    """The program's exit status, None if it timed out, and its output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node {report.ranks} --master-addr 127.0.0.1 --master-port {port}"
    command = [environment / "bin/python", *(torchrun.split() if report.ranks else []), report.path]
    segments = lambda: set(Path("/dev/shm").glob(f"deepspeed*_127.0.0.1_{port}_*"))  # Upstream can leave these.
    earlier = segments()
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.Popen(
            command,
            cwd=scratch,
            env={**variables(environment), "TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            output, _ = process.communicate(timeout=timeout)
            return process.returncode, output
        except subprocess.TimeoutExpired as expired:
            return None, (expired.output or b"").decode(errors="replace")
        finally:
            stop(process)
            for segment in segments() - earlier:
                segment.unlink(missing_ok=True)


def compile_upstream():
    environment = ENVIRONMENTS["upstream"]
    print("Building upstream's ops, which takes minutes the first time. Let it finish.", file=sys.stderr)
    command = [environment / "bin/python", "-I", "-c", COMPILE]
    result = subprocess.run(command, env=variables(environment), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Upstream's ops did not build:\n{result.stdout}{result.stderr}")


def main():
    known = {report.path.stem: report for report in reports()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="REPORT", help="file names without .py; by default all")
    parser.add_argument("--only", choices=ENVIRONMENTS, help="run one package")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each run (default: %(default)s)")
    parser.add_argument("--issue", action="store_true", help="print one report as an issue's text, and run nothing")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in known]:
        parser.error(f"no report is called {unknown[0]}. There are: {', '.join(known)}")
    if arguments.issue:
        if len(arguments.names) != 1:
            parser.error(f"--issue needs one report. The most severe come first: {', '.join(known)}")
        print(known[arguments.names[0]].as_issue())
        return 0
    packages = [arguments.only] if arguments.only else list(ENVIRONMENTS)
    for package in packages:
        if not (ENVIRONMENTS[package] / "bin/python").exists():
            parser.error(f"{ENVIRONMENTS[package]} is missing. `make test` builds .venv, and `make peer` .venv-peer")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the current run is stopped.
    if "upstream" in packages:
        compile_upstream()

    row = lambda *cells: print("".join(f"{cell:<21}" for cell in cells).rstrip(), flush=True)
    row("report", "kind", *packages)
    surprises = []
    for name in arguments.names or known:
        report, verdicts = known[name], []
        for package in packages:
            status, output = run(report, ENVIRONMENTS[package], arguments.timeout)
            verdicts.append(report.verdict(status, output))
            if verdicts[-1] not in (RIGHT if package == "ours" else FAULT, UNAVAILABLE):
                surprises.append(f"\n--- {name}, {package}: {verdicts[-1]}\n{output[-6000:]}")
        row(name, report.kind, *verdicts)
    print(*surprises, sep="", end="")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
