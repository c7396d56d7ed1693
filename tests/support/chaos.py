"""A seeded stream of payloads, with blows to the manager, the watchdog and the supervisors."""

import collections
import contextlib
import itertools
import os
import random
import signal
import threading
import time

from pilotcg.wire import statedir
from support import MIB, PATIENCE, is_alive, state_of

# kind: steps, request in MiB, flags, the outcomes that are right for it
KINDS = {
    "healthy": ("alloc:4 sleep:0.5", 32, {"priority": 5}, {"exited"}),
    "runaway": ("alloc:200 hold", 24, {"priority": 1}, {"memory_limit"}),
    "warned": ("trap:USR1 alloc:200 hold", 24, {"priority": 1, "warn_signal": "USR1"}, {"memory_limit"}),
    "hooked": ("alloc:200 hold", 24, {"priority": 1, "on_warning": "sleep 0.2"}, {"memory_limit"}),
    "large": ("alloc:{half} sleep:{nap}", None, {}, {"exited", "evicted"}),
}
_BLOWS = list(itertools.product(("manager", "watchdog", "supervisor"), (signal.SIGKILL, signal.SIGSTOP)))


class Chaos:
    def __init__(self, pilot, seed, strike_at=(), large_mib=None):
        """Each time that the manager logs one of the words in `strike_at`, it is killed."""
        self._strike_at, self.timed_blows = dict.fromkeys(strike_at, 0), []
        self.spares_the_keepers = False
        self._pilot, self._random = pilot, random.Random(seed)
        self._room = pilot.status()["pool"]["limit"] // MIB
        self._large_mib = large_mib or self._room * 7 // 10
        self._running = []
        self._expected, self._orphaned = {}, set()
        self._deck = []
        self.blows = []
        self.journal = collections.defaultdict(list)
        self._seen = set()

    def _launch(self, kinds):
        kind = self._random.choice(kinds or ["healthy", "large", "large", *KINDS])
        text, request, flags, outcomes = KINDS[kind]
        command = text.format(half=self._room * 55 // 100, nap=4 if self._strike_at else 1)
        # Were the large ones of one kind, auto would learn to keep them apart.
        name = kind if request else f"large{len(self._expected)}"
        run = self._pilot.launch(command, request or self._large_mib, wait="10m", kind=name, **flags)
        self._running.append(run)
        self._expected[run.name] = outcomes

    def _strike(self):
        """Each kind of blow comes once before any comes twice."""
        self._deck = self._deck or self._random.sample(_BLOWS, len(_BLOWS))
        target, number = self._deck.pop()
        status = self._pilot.status()
        time.sleep(self._random.uniform(0, 1))  # the moment is what is being varied
        if target != "supervisor" and not self.spares_the_keepers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(status[f"{target}_pid"], number)
        else:
            run = self._random.choice(self._running)
            run.process.send_signal(number)
            if number == signal.SIGKILL:
                self._orphaned.add(run.name)
            else:
                # From a thread: a manager that is stopped with every supervisor passes for suspended, and
                # nothing answers this test until one of them goes on.
                threading.Timer(2, run.process.send_signal, [signal.SIGCONT]).start()
        self.blows.append((target, number))

    def _strike_if_logged(self):
        for words, seen in self._strike_at.items():
            if (count := self._pilot.log.count(words)) > seen:
                self._strike_at[words] = count
                with contextlib.suppress(ProcessLookupError):
                    os.kill(statedir.read_info(str(self._pilot.state_dir))["keepers"][-1][0], signal.SIGKILL)
                    self.timed_blows.append(words)

    def _describe_hang(self):
        keepers = statedir.read_info(str(self._pilot.state_dir)).get("keepers", ())
        runs = [(run.name, state_of(run.process.pid), run.stderr) for run in self._running]
        return (
            f"supervisors: {runs}\nwatchdog and manager: {[state_of(pid) for pid, _ in keepers]}\n"
            f"last blows: {self.blows[-6:]}\n{(self._pilot.log or '')[-3000:]}"
        )

    def _drain_to(self, count):
        deadline = time.monotonic() + 2 * PATIENCE
        while len(self._running) > count:
            assert time.monotonic() < deadline, self._describe_hang()
            self._strike_if_logged()
            self._running = [run for run in self._running if run.is_running or run.close()]
            time.sleep(0.05)

    def _read_journal(self):
        """As it goes, since a long run outlasts the journal's rotation."""
        for entry in self._pilot.entries():
            if (key := (entry["report"]["id"], entry["ended_at"])) not in self._seen:
                self._seen.add(key)
                self.journal[entry["report"]["name"]].append(entry["report"])

    def run(self, payloads, at_once, blow_every, kinds=None):
        for number in range(1, payloads + 1):
            self._launch(kinds)
            if number % blow_every == 0:
                self._strike()
            self._drain_to(at_once - 1)
        self._drain_to(0)

    def check(self):
        self._pilot.assert_settled()
        self._read_journal()
        for name, outcomes in self._expected.items():
            reports = self.journal[name]
            if name in self._orphaned:  # it may have died before it reached the manager
                assert len(reports) <= 1, reports
                continue
            assert len(reports) == 1, (name, reports)
            # While the manager is away the kernel evicts, by score and size, so a runaway may go for the pool.
            allowed = outcomes | ({"evicted"} if "memory_limit" in outcomes else set())
            assert reports[0]["outcome"] in allowed, reports
        status = self._pilot.status()
        assert is_alive(status["manager_pid"]) and is_alive(status["watchdog_pid"])
        if self._pilot.slot:
            assert int((self._pilot.pool / "memory.high").read_text()) == status["pool"]["limit"]
