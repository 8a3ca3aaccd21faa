"""The guard's loop: start the children, watch them, and leave nothing running."""

import contextlib
import dataclasses
import math
import os
import select
import signal
import subprocess
import time

import psutil

from deepspeed._utils.logging import logger

from .child import Child
from .peers import Peers
from .reports import Contact, Failure, ReportFilter, send_report, signal_name, write_stderr
from .signals import Inbox

# Seconds from the request to stop until SIGKILL. A signalled job may want to save; a broken one cannot.
SIGNALLED_GRACE = 30.0
FAILED_GRACE = 5.0
STARTER_MARGIN = 10.0  # A starter outlasts its node's grace, to carry the last output.
_STARTER_CLEANUP = 2.0  # If srun is killed with no time to answer SIGTERM, its tasks run on.
_TICK = 0.2

_ABORT = signal.SIGALRM  # From the runner to a node: stop as after a failure.
_FOR_THE_RANKS = (signal.SIGUSR1, signal.SIGUSR2)  # Schedulers warn of pre-emption with these.


def watched_signals() -> list[signal.Signals]:
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, _ABORT, *_FOR_THE_RANKS]
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return numbers if under_nohup else [*numbers, signal.SIGHUP]


@dataclasses.dataclass
class _Running:
    child: Child
    process: "subprocess.Popen[bytes]"
    reports: ReportFilter = dataclasses.field(default_factory=ReportFilter)
    contacts: dict[int, Contact] = dataclasses.field(default_factory=dict)


class Supervisor:
    """`host` names this machine in messages. One with a `contact` answers to a runner, through its own output."""

    def __init__(
        self, children: list[Child], host: str, *, contact: Contact | None = None, peers: Peers | None = None
    ) -> None:
        self.host = host
        self._children = children
        self._contact = contact
        self._peers = peers
        self._margin = STARTER_MARGIN if children[0].is_starter else 0.0
        self._running: dict[int, _Running] = {}
        self._streams: dict[int, _Running] = {}
        self._messengers: dict[int, tuple[subprocess.Popen[bytes], _Running, int]] = {}
        self._inbox = Inbox()
        self._failure: Failure | None = None
        self._deadline = math.inf
        self._interrupted = False

    def run(self, lifeline: int) -> int:
        self._listen(lifeline)
        try:
            self._start()
            while self._running and time.monotonic() < self._deadline:
                self._step(_TICK)
            self._end_leftovers()
        finally:
            self._kill_leftovers()
        for descriptor in list(self._streams):
            self._relay(descriptor)
        return self.conclude(self._failure)

    def announce(self, failure: Failure) -> None:
        """Tell the other nodes at once: their ranks are about to fail too, and must not be blamed."""
        if self._contact:
            send_report(**dataclasses.asdict(failure))
        if self._peers:
            self._peers.exchange(failure)

    def conclude(self, failure: Failure | None) -> int:
        """Returns the exit status."""
        if self._contact:
            send_report(task=self._contact.task, pid=0)
        elif failure:
            logger.error(failure.message)
        # When a task fails, MPI and Slurm kill the others, which may still be saving. The runner has the true status.
        if not failure or (self._contact and failure.requested):
            return 0
        return failure.status

    def _listen(self, lifeline: int) -> None:
        self._lifeline = lifeline
        self._signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)
        numbers = [*watched_signals(), signal.SIGCHLD]
        for number in numbers:
            signal.signal(number, lambda *_: None)  # The wake-up pipe carries the number to the loop.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        self._poll = select.poll()
        self._poll.register(self._signals, select.POLLIN)
        self._poll.register(lifeline, select.POLLIN)
        if self._contact:
            self._poll.register(1, select.POLLHUP)  # All that a node sees of a lost ssh connection.
            send_report(**dataclasses.asdict(self._contact))

    def _start(self) -> None:
        for child in self._children:
            logger.debug(f"starting {child.name}: {child.command[0]}")
            try:
                process = child.start()
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                return self._fail(Failure(status, f"{child.name} could not start: {error}"))
            running = self._running[process.pid] = _Running(child, process)
            if process.stderr:
                descriptor = process.stderr.fileno()
                os.set_blocking(descriptor, False)
                self._streams[descriptor] = running
                self._poll.register(descriptor, select.POLLIN)

    def _step(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._signals:
                for number in os.read(descriptor, 256):
                    if number != signal.SIGCHLD:
                        self._inbox.add(number, by_front=False)
            elif descriptor in self._streams:
                self._relay(descriptor)
            elif descriptor == self._lifeline and (numbers := os.read(descriptor, 256)):
                for number in numbers:
                    self._inbox.add(number, by_front=True)
            else:
                self._poll.unregister(descriptor)
                what = "lost its connection" if descriptor == 1 else "was killed"
                self._fail(Failure(128 + signal.SIGKILL, f"the launcher on {self.host} {what}"))
        for received in self._inbox.take():
            self._on_signal(received.number, delivered=received.by_everyone)
        if self._peers and (heard := self._peers.exchange(self._failure)):
            self._stop_once(heard)
        if not self._inbox.is_undecided():  # A rank that the same signal has ended must not count as a failure.
            self._reap()

    def _on_signal(self, number: int, *, delivered: bool) -> None:
        failure = Failure(128 + number, f"the launcher on {self.host} was stopped by {signal_name(number)}")
        if number in _FOR_THE_RANKS:
            if not delivered:
                self._signal_children(number)
        elif number == _ABORT or (number == signal.SIGINT and self._interrupted):
            self._fail(failure)
        else:
            self._interrupted |= number == signal.SIGINT
            passed_on = signal.SIGINT if number == signal.SIGINT else signal.SIGTERM
            self._stop(dataclasses.replace(failure, requested=True, delivered=delivered), passed_on)

    def _relay(self, descriptor: int) -> None:
        """Pass on what a starter has written, and act on the reports in it."""
        running = self._streams[descriptor]
        try:
            chunk = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return
        output, reports = running.reports.feed(chunk)
        write_stderr(output)
        for report in reports:
            if "pid" in report:
                running.contacts[report["task"]] = Contact(**report)
            else:
                self._stop_once(Failure(**report))
        if not chunk:
            self._poll.unregister(descriptor)
            del self._streams[descriptor]

    def _reap(self) -> None:
        ended = []
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                if running := self._running.pop(result[0], None):
                    running.process.returncode = os.waitstatus_to_exitcode(result[1])
                    ended.append(running)
                elif result[0] in self._messengers:
                    self._on_messenger_end(*result)
        failed = [running for running in ended if running.process.returncode]
        if not failed:
            return
        for descriptor in list(self._streams):  # A node's own report says more than its starter's status.
            self._relay(descriptor)
        # Among ranks found dead together, one that was killed is the cause: the others raise or abort in reply.
        first = min(failed, key=lambda r: r.process.returncode > 0 or r.process.returncode == -signal.SIGABRT)
        self._stop_once(Failure.of_process(first.child.name, first.process.returncode, first.child.log))

    def _stop_once(self, failure: Failure) -> None:
        """A rank or node that ends while the job is stopping does not cut the others' time short."""
        if not self._failure:
            self._stop(failure, signal.SIGTERM if failure.requested else _ABORT)

    def _fail(self, failure: Failure) -> None:
        self._stop(failure, _ABORT)

    def _stop(self, failure: Failure, number: int) -> None:
        """The first call decides the outcome; a later one can only bring the deadline forward."""
        grace = FAILED_GRACE if number == _ABORT else SIGNALLED_GRACE
        deadline = time.monotonic() + grace + self._margin
        if deadline >= self._deadline:
            return
        self._deadline = deadline
        if not self._failure:
            self._failure = failure
            self.announce(failure)
        if not failure.delivered:
            self._signal_children(number)

    def _signal_children(self, number: int) -> None:
        if number == signal.SIGINT and not self._margin:  # As from a terminal: a wrapper script would not pass it on.
            return _signal_all(_descendants(), number)
        for pid, running in self._running.items():
            if running.child.is_starter:
                self._signal_tasks(running, number)
            else:
                os.kill(pid, number if number in _FOR_THE_RANKS else signal.SIGTERM)

    def _signal_tasks(self, starter: _Running, number: int) -> None:
        child = starter.child
        all_started = len(starter.contacts) == child.tasks
        if not child.messenger or not all_started or (number == _ABORT and child.ends_its_tasks):
            return self._without_messenger(starter, number)
        if contacts := [contact for contact in starter.contacts.values() if contact.pid]:
            try:
                process = child.messenger(number, contacts).start()
            except OSError:
                return self._without_messenger(starter, number)
            self._messengers[process.pid] = (process, starter, number)

    def _on_messenger_end(self, pid: int, wait_status: int) -> None:
        process, starter, number = self._messengers.pop(pid)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        if process.returncode and starter.process.pid in self._running:
            self._without_messenger(starter, number)

    def _without_messenger(self, starter: _Running, number: int) -> None:
        if number in _FOR_THE_RANKS:
            logger.warning(f"{signal_name(number)} could not be passed on to the ranks of {starter.child.name}")
        else:
            os.kill(starter.process.pid, signal.SIGTERM)

    def _leftovers(self) -> list[psutil.Process]:
        """After a success, what has left our session on purpose, such as an uploader, may go on."""
        processes = []
        for process in _descendants():
            with contextlib.suppress(psutil.Error, OSError):
                spared = not self._failure and os.getsid(process.pid) != os.getpid()
                if not spared and process.status() != psutil.STATUS_ZOMBIE:
                    processes.append(process)
        return processes

    def _end_leftovers(self) -> None:
        deadline = time.monotonic() + (SIGNALLED_GRACE if self._failure else FAILED_GRACE)
        deadline = min(deadline, self._deadline + (_STARTER_CLEANUP if self._margin else 0.0))
        _signal_all(self._leftovers(), signal.SIGTERM)
        while self._leftovers() and time.monotonic() < deadline:
            self._step(0.05)

    def _kill_leftovers(self) -> None:
        deadline = time.monotonic() + FAILED_GRACE  # A process stuck in a driver cannot be killed.
        while (processes := self._leftovers()) and time.monotonic() < deadline:
            _signal_all(processes, signal.SIGKILL)
            time.sleep(0.02)


def _descendants() -> list[psutil.Process]:
    return psutil.Process(os.getpid()).children(recursive=True)


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
