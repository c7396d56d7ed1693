"""The handle on one payload that `pilotcg.pilot` gives out."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import select
import signal
import subprocess
import threading
import time
from typing import NoReturn, Protocol

from pilotcg.errors import Denied, Invalid, StillRunning, of_kind
from pilotcg.linux import proc
from pilotcg.linux.cgroup import Cgroup
from pilotcg.wire import messages as m
from pilotcg.wire import protocol
from pilotcg.wire.documents import Report
from pilotcg.wire.report import new_report

_FOR_EVER_SECONDS = 2e6  # poll() can wait no longer
_STAYS_HERE = "a Job works only in the process that started it. Pass on its report, or its id for Pilot.set and Pilot.resize"


class _Adjuster(Protocol):
    def set(self, name: str, key: str, value: object) -> None: ...

    def resize(self, name: str, memory: int | str) -> None: ...


class _Collector:
    """One thread that completes the futures of all jobs. It ends when none is left to wait for."""

    def __init__(self) -> None:
        self.start_afresh()
        os.register_at_fork(after_in_child=self.start_afresh)

    def start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Job, int] = {}
        self._wake: int | None = None

    def watch(self, job: Job, fd: int) -> None:
        with self._lock:
            if self._wake is None:
                woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                threading.Thread(target=self._work, args=(woken, wake), name="pilotcg", daemon=True).start()
                self._wake = wake
            self._jobs[job] = fd
            self._rouse()

    def forget(self, job: Job) -> None:
        with self._lock:
            if self._jobs.pop(job, None) is not None:
                self._rouse()

    def _rouse(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake or -1, b".")

    def _work(self, woken: int, wake: int) -> None:
        while True:
            with self._lock:
                if not (jobs := {fd: job for job, fd in self._jobs.items()}):
                    self._wake = None
                    os.close(woken)
                    os.close(wake)
                    return
            poller = select.poll()
            for fd in (woken, *jobs):
                poller.register(fd, select.POLLIN)
            for fd, _ in poller.poll():
                if fd == woken:
                    os.read(woken, 1 << 16)
                else:
                    jobs[fd].poll()


_collector = _Collector()


class Job:
    """A payload that `Pilot.run` has started."""

    def __init__(
        self, pilot: _Adjuster, supervisor: subprocess.Popen[bytes], progress: int, name: str
    ) -> None:
        self._pilot, self._supervisor, self._lock = pilot, supervisor, threading.Lock()
        self._progress = open(progress, "rb", buffering=0)  # noqa: SIM115
        self._fd, self._owner, self._unread = progress, os.getpid(), b""
        self._report: Report | None = None
        self._future: concurrent.futures.Future[Report] = concurrent.futures.Future()
        self._future.set_running_or_notify_cancel()  # so that it cannot be cancelled while its payload runs on
        self.name = name
        self.stdin, self.stdout, self.stderr = supervisor.stdin, supervisor.stdout, supervisor.stderr
        try:
            first = self._next_message(None) or {}
        except BaseException:  # such as a Ctrl-C while it waits for room
            supervisor.kill()
            self._close()
            raise
        self.id = first.get("id") or ""
        """As in the status and the journal. Empty for a payload that `on_failure` let run unmanaged."""
        self._main = proc.Process(*first["main"]) if "main" in first else None
        self._cgroup = first.get("cgroup")
        self.pid = self._main.pid if self._main else None
        """The pid of its main process. None if it never started."""
        if "id" not in first:
            self._conclude(first)
            self._complete()
            if self._report and self._report["outcome"] in ("refused", "signaled"):
                raise of_kind(first.get("refusal") or "", self._report["message"])

    def __reduce__(self) -> NoReturn:
        raise Invalid(_STAYS_HERE)

    def _require_owner(self) -> None:
        """A forked copy shares the pipe, and would take the report away from the original."""
        if os.getpid() != self._owner:
            raise Denied(_STAYS_HERE)

    def _next_message(self, deadline: float | None) -> m.Progress | None:
        """None if the deadline passes, and an empty message if the supervisor has gone."""
        poller = select.poll()
        poller.register(self._progress, select.POLLIN)
        while b"\n" not in self._unread:
            if not poller.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000):
                return None
            if not (data := self._progress.read(1 << 16)):
                return {}
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message: m.Progress = protocol.decode(line)
        return message

    def _close(self) -> None:
        self._supervisor.wait()
        self._progress.close()

    def _conclude(self, last: m.Progress) -> None:
        if "report" not in last:
            lost = "The payload was killed because the process that supervised it was killed."
            last["report"] = report = new_report(self.name, None, None, "signaled", lost)
            report["id"], report["cause"], report["signal"] = self.id or None, "supervisor_lost", 9
        self._close()
        self._report = last["report"]

    def _complete(self) -> None:
        """Complete the future. The lock must not be held, because the future's callbacks may use this job."""
        _collector.forget(self)
        if self._report:
            with contextlib.suppress(concurrent.futures.InvalidStateError):  # another thread was first
                self._future.set_result(self._report)

    def wait(self, timeout: float | None = None) -> Report:
        """Its report, once it has ended. After `timeout` seconds this raises `StillRunning`."""
        self._require_owner()
        timeout = None if timeout is None or timeout > _FOR_EVER_SECONDS else timeout
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._report is None and self._lock.acquire(timeout=-1 if timeout is None else max(0, timeout)):
            try:
                if self._report is None and (last := self._next_message(deadline)) is not None:
                    self._conclude(last)
            finally:
                self._lock.release()
        if self._report is None:
            raise StillRunning(f"{self.name} is still running")
        self._complete()
        return self._report

    def poll(self) -> Report | None:
        """Its report, or None while it runs."""
        try:
            return self.wait(0)
        except StillRunning:
            return None

    def future(self) -> concurrent.futures.Future[Report]:
        """A future of its report, for `concurrent.futures.wait`, `as_completed` and `asyncio.wrap_future`."""
        if self.poll() is None:
            _collector.watch(self, self._fd)
            self.poll()  # another thread may have seen it end meanwhile
        return self._future

    def signal(self, number: int) -> None:
        """Send its main process a signal. Nothing happens if it has ended."""
        self._require_owner()
        if number not in {0, *signal.valid_signals()}:
            raise Invalid(f"{number!r} is not a signal. Give one such as signal.SIGTERM")
        if self._main:
            self._main.signal(number)

    def _processes(self) -> tuple[list[proc.Process], list[proc.Process]]:
        """The supervisor's helpers, and the payload's processes with the main one first."""
        self._require_owner()
        if self._supervisor.poll() is not None:
            return [], []
        family = proc.descendants(self._supervisor.pid)
        helpers = [pid for pid in family if protocol.WITNESS_MARK in proc.environment(pid)]
        pids = dict.fromkeys([self.pid or 0, *family, *(Cgroup(self._cgroup).pids() if self._cgroup else ())])
        found = [process for process in map(proc.Process.find, pids) if process]
        found = [process for process in found if process.pid != self.pid or process == self._main]
        payloads = [each for each in found if each.pid not in helpers]
        return [each for each in found if each.pid in helpers], payloads

    def terminate(self) -> None:
        """Send SIGTERM to each of its processes. A paused payload is woken for it."""
        helpers, payloads = self._processes()
        for helper in helpers:  # by these the supervisor knows not to pass the signal on again
            helper.signal(signal.SIGTERM)
        if helpers:
            self._supervisor.send_signal(signal.SIGTERM)
        for process in payloads:
            process.signal(signal.SIGTERM)

    def kill(self) -> None:
        """Send SIGKILL to each of its processes."""
        for process in self._processes()[1]:
            process.signal(signal.SIGKILL)

    def set(self, key: str, value: object) -> None:
        self._require_owner()
        self._pilot.set(self.id or self.name, key, value)

    def resize(self, memory: int | str) -> None:
        self._require_owner()
        self._pilot.resize(self.id or self.name, memory)
