"""Drives the real commands, as a pilot's scripts would."""

import contextlib
import itertools
import json
import os
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from pilotcg import boot
from pilotcg.errors import PilotcgError
from pilotcg.wire import client, journal, statedir
from support import PATIENCE, is_alive, wait_for
from support.slots import SLOT_GLOBS, UID, Slot

PILOTCG = boot.command_for("pilotcg.cli")
_STEPS = [os.path.realpath(sys.executable), "-IS", str(Path(__file__).with_name("steps.py"))]
_numbers = itertools.count()


def steps(text):
    return [*_STEPS, *text.split()]


def clean_environment():
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PILOTCG_", "_CONDOR_", "SLURM_"))}
    return {**kept, "PILOTCG_SITE_SOCKET": "/nonexistent/site.sock"}


class Site:
    """A running site service."""

    def __init__(self, policy=None, command=PILOTCG):
        self.directory = Path(tempfile.mkdtemp(prefix="site-"))
        self.directory.chmod(0o755)
        self.socket, self.config = str(self.directory / "site.sock"), self.directory / "site.yaml"
        self.config.write_text(
            yaml.safe_dump({"site": {"users": [UID], "slots": SLOT_GLOBS}, **(policy or {})})
        )
        self._command = [*command, "site", "serve", "--config", self.config, "--socket", self.socket]
        self.start()

    def start(self):
        with open(self.directory / "log", "w") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        wait_for(lambda: "serving" in (self.directory / "log").read_text(), "the site service")

    def stop(self):
        self.process.kill()
        self.process.wait()


class Run:
    """One `pilotcg run`. Its payload's `await` step waits for `go()`."""

    def __init__(self, pilot, command, flags, **popen):
        number = next(_numbers)
        self.name = flags.setdefault("name", f"payload{number}")
        self._pilot, self._stderr = pilot, pilot.directory / f"{number}.err"
        self.report_path = Path(flags.setdefault("report", pilot.directory / f"{number}.json"))
        arguments = [
            f"--{flag.replace('_', '-')}" + ("" if each is True else f"={each}")
            for flag, value in flags.items()
            for each in (value if isinstance(value, list) else [value])
            if each is not None
        ]
        command = steps(command) if isinstance(command, str) else command
        with open(self._stderr, "w") as stderr:
            options = {
                "stdin": subprocess.PIPE,
                "stdout": subprocess.PIPE,
                "stderr": stderr,
                "bufsize": 0,
                **popen,
            }
            self.process = pilot.spawn([*pilot.command, "run", *arguments, "--", *command], **options)

    def line(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], (
            f"{self.name} says nothing: {self.stderr}"
        )
        return self.process.stdout.readline().decode().strip()

    def expect(self, text):
        assert (line := self.line()) == text, (
            f"{self.name} said {line!r}: {(self if line else self.wait()).stderr}"
        )
        return self

    def go(self):
        self.process.stdin.write(b"\n")
        return self

    def wait(self):
        self.code = self.process.wait(PATIENCE)
        if self.process.stdout and not self.process.stdout.closed:
            os.set_blocking(self.process.stdout.fileno(), False)
            self.output = (self.process.stdout.read() or b"").decode()
        self.close()
        return self

    def close(self):
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            pipe.close()

    def end(self):
        self.process.terminate()
        return self.wait()

    @property
    def is_running(self):
        return self.process.poll() is None

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def report(self):
        self.wait()
        return json.loads(self.report_path.read_text())

    @property
    def outcome(self):
        return self.report["outcome"]

    @property
    def status(self):
        return next((p for p in self._pilot.status()["payloads"] if p["name"] == self.name), None)

    @property
    def cgroup(self):
        return Path(self.status["cgroup"])


class Pilot:
    def __init__(self, mode, *, mib=512, layout="flat", slot=None, site=None, command=PILOTCG):
        self.mode, self.mib, self.command = mode, mib, command
        self.slot = slot or (None if mode == "polling" else Slot(layout, mib))
        self.directory = Path(tempfile.mkdtemp(prefix="pilot-"))
        if self.slot:
            os.chown(self.directory, self.slot.uid, self.slot.uid)
        self.state_dir = self.directory / "state"
        self.environment = {**clean_environment(), "TMPDIR": str(self.directory)}
        if site:
            self.environment["PILOTCG_SITE_SOCKET"] = site.socket
        self._processes, self._runs = [], []

    def spawn(self, command, *, env=None, before=lambda: None, **popen):
        def prepare():
            before()
            if self.slot:
                self.slot.enter()

        popen.setdefault("cwd", self.directory)
        environment = {k: str(v) for k, v in {**self.environment, **(env or {})}.items() if v is not None}
        self._processes = [process for process in self._processes if process.returncode is None]
        self._processes.append(subprocess.Popen(command, env=environment, preexec_fn=prepare, **popen))
        return self._processes[-1]

    def call(self, command, **popen):
        process = self.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen)
        stdout, stderr = process.communicate(timeout=PATIENCE)
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def cli(self, *arguments, expect=0, **popen):
        done = self.call([*self.command, *map(str, arguments)], **popen)
        assert expect in (None, done.returncode), f"exit {done.returncode}: {done.stderr}"
        return done

    def shell(self, script):
        return self.call(["sh", "-c", script])

    def start_arguments(self, policy=None):
        config = self.directory / "policy.yaml"
        config.write_text(yaml.safe_dump(policy or {}))
        limit = [] if self.slot or not self.mib else ["--memory", str(self.mib)]
        owner = [] if self.slot else ["--pilot-pid", str(os.getpid())]
        return [
            "start",
            "--mode",
            self.mode,
            "--config",
            config,
            "--state-dir",
            self.state_dir,
            *limit,
            *owner,
        ]

    def start(self, policy=None, *arguments, **popen):
        self.started = self.cli(*self.start_arguments(policy), *arguments, **popen)
        self.environment.update(
            shlex.split(line)[1].split("=", 1) for line in self.started.stdout.splitlines()
        )
        return self

    def launch(self, command, memory=64, *, popen=None, **flags):
        self._runs = [run for run in self._runs if run.process.returncode is None]
        self._runs.append(Run(self, command, {"memory": memory, **flags}, **(popen or {})))
        return self._runs[-1]

    def run(self, command, memory=64, **flags):
        return self.launch(command, memory, **flags).wait()

    def resident(self, mib, memory=None, then="await", **flags):
        """A payload that holds `mib`, and ends well at `go()`."""
        return self.launch(f"alloc:{mib} say:up {then}", memory or mib + 32, **flags).expect("up")

    @property
    def home(self):
        return Path(os.path.realpath(self.state_dir / statedir.SOCKET)).parent

    def status(self, fresh=True):
        return client.ask(str(self.state_dir), {"op": "status", "fresh": fresh}, PATIENCE)["status"]

    @property
    def pool(self):
        return Path(self.status()["pool"]["cgroup"])

    def entries(self):
        return list(journal.entries_at(str(self.state_dir)))

    def signal_manager(self, number):
        os.kill(pid := self.status()["manager_pid"], number)
        return pid

    def kill_keepers_for_good(self):
        """A watchdog that gives up removes the plan, so that nobody brings a manager back."""
        (self.home / statedir.PLAN).unlink()
        os.killpg(statedir.read_info(str(self.home))["keepers"][0][0], signal.SIGKILL)

    def await_new_manager(self, old):
        wait_for(lambda: self.status()["manager_pid"] != old, "a new manager")

    def assert_settled(self):
        """The pilot lives, bookings add up to nothing, and nothing is left in the pool."""
        wait_for(lambda: not self.status()["payloads"], "the payloads to end")
        assert self.status()["pool"]["booked"] == 0
        if self.slot:
            self.slot.assert_pilot_unharmed()
            pool = self.pool
            wait_for(lambda: not any(path.is_dir() for path in pool.iterdir()), "the pool to be empty")
        assert "Traceback" not in (self.log or ""), self.log

    @property
    def log(self):
        with contextlib.suppress(OSError):
            return (self.state_dir / statedir.LOG).read_text()

    def end_payloads(self):
        for process in self._processes:
            process.kill()
            process.wait()
        for run in self._runs:
            run.close()

    def close(self):
        log, info = self.log, statedir.read_info(str(self.state_dir))
        self.end_payloads()
        if self.slot:
            self.slot.clean_up()
        else:
            with contextlib.suppress(PilotcgError):
                client.ask(str(self.state_dir), {"op": "stop"})
            statedir.await_exit(info)
            for pid, _ in info.get("keepers", ()) if statedir.is_tended(info) else ():
                if is_alive(pid):
                    os.kill(pid, signal.SIGKILL)
        if "PYTEST_CURRENT_TEST" in os.environ:  # shown if the test failed
            print(log)
        shutil.rmtree(self.directory, ignore_errors=True)
        assert "Traceback" not in (log or "")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
