"""Whole lives of pilots, by chance: the real core under every policy, and every mishap that the model has.

python -m support.simulation FIRST_SEED COUNT
"""

import contextlib
import random
import sys

from pilotcg.errors import PilotcgError
from pilotcg.manager.core import events
from support import MIB, promises
from support.model import Caller, Killed, Model

USR1 = 10
POLICIES = {
    "observe": ["false"] * 9 + ["true"],
    "pool.overbook": ["1", "2", "3", "3", "auto", "auto"],
    "pool.overbook_cpus": [None, None, "2", "auto"],
    "pool.prior": [None, {"memory": "0.3", "cpus": "0.5"}],
    "pool.on_shortage": ["evict", "pause"],
    "pool.pause_max": ["3s"],
    "payload.strict": ["true"] * 4 + ["false"],
    "payload.headroom": ["1", "1", "1.2"],
    "payload.oom_group": ["true"] * 4 + ["false"],
    "warning.grace": ["1s", "2s"],
    "stall.after": ["2s"],
    "stall.action": ["report", "kill"],
}
STEP_SECONDS = 0.5


class Simulation(Model):
    def __init__(self, seed):
        self.dice, self.trace = random.Random(seed), []
        self.outages, self.effects_to_live, self.back_at = 0, None, None
        choose = self.dice.choice
        settings = {key: value for key, values in POLICIES.items() if (value := choose(values))}
        mode = choose(["delegated", "delegated", "admin", "polling"])
        kill_first = mode != "polling" and self.dice.random() < 0.25
        self.trace.append((1000, f"{mode}{', killing first' * kill_first}, {settings}"))
        super().__init__(
            1000, settings, mode=mode, interval=1, kill_first=kill_first, lifetime=choose([None, 20])
        )
        self.backend.swap = choose([0, 300, 2000, 2000]) * MIB

    def note(self, text):
        self.trace.append((self.now, text))

    def before(self, effect):
        if self.effects_to_live is not None:
            self.effects_to_live -= 1
            if self.effects_to_live < 0:
                raise Killed(type(effect).__name__)
        if type(effect) is events.Log:
            self.note(f"    manager: {effect.text}")
        elif type(effect) is events.Save and effect.record and "state" in effect.record:
            promises.check_victim(self, effect.key)

    def on_report(self, job):
        promises.check_report(self, job, job.report)

    @contextlib.contextmanager
    def mortal(self):
        try:
            yield
        except Killed as killed:
            self.lose_the_manager(f"before {killed}")

    def lose_the_manager(self, when):
        if self.driver:
            self.note(f"the manager dies {when}")
            self.driver, self.outages = None, self.outages + 1
            self.back_at = self.now + self.dice.choice([0, 0, 2])
            self.backend.lift_brakes()

    def submit(self, event):
        with self.mortal():
            super().submit(event)

    def advance(self, seconds):
        for _ in range(max(1, round(seconds / STEP_SECONDS))):
            self.now += (step := min(seconds, STEP_SECONDS))
            if self.driver:
                self.state.now(step)
            elif self.now >= self.back_at:
                self.note("a new manager starts")
                self.effects_to_live = self.dice.randrange(12) if self.dice.random() < 0.1 else None
                self.replace_manager()
            self.backend.run()
            self.tend_supervisors()
            if self.driver and not self.has_stopped:
                with self.mortal():
                    self.timers.run_due()
                    self.finish_storing()
            self.tend_supervisors()
            promises.check_moment(self)
            if self.has_stopped:
                return

    def tend_supervisors(self):
        for job in self.supervisors:
            if not job.is_open or job.report:
                continue
            if job.inside and job.inside.group.is_dead:  # a nested run is among its parent's processes
                job.die()
            elif not job.is_admitted or job.is_finishing:
                continue
            elif job.group.is_dead or {"event": "give_up"} in job.events:
                job.finish(None)

    def running(self):
        return [j for j in self.supervisors if j.is_open and j.is_admitted and not j.is_finishing]

    def ask_if_allowed(self, op, **fields):
        with contextlib.suppress(PilotcgError):
            return self.ask(op, **fields)

    def start(self, what, mib, **options):
        choose = self.dice.choice
        options |= {"priority": choose([0, 0, 1, 2]), "salvages": choose([False, False, True])}
        options |= choose([{}, {}, {"warn_signal": USR1}, {"has_hook": True}])
        shown = {key: value for key, value in options.items() if value and key not in ("inside", "join")}
        self.note(f"{what} {len(self.supervisors) + 1} asks for {mib} MiB, {shown}")
        job = self.launch(mib, name=f"job{len(self.supervisors) + 1}", **options)
        if job.is_admitted:
            job.group.wanted = int(mib * choose([0.1, 0.6, 0.8]) * MIB)
        return job

    # What can happen. Each of the first kind befalls a running job.

    def grow(self, job):
        share = self.dice.choice([0.1, 0.5, 0.8, 0.92, 0.99, 1.3, 4])
        self.note(f"{job.name} heads for {share:.0%} of its request")
        job.group.wanted = int(job.requests[-1] * share)

    def finish(self, job):
        if not (job.group.is_frozen or job.group.is_stuck or job.group.is_dead):
            self.note(f"{job.name} exits")
            if self.dice.random() < 0.8:  # or it leaves processes behind
                job.group.end("itself")
            job.finish(self.dice.choice([0, 0, 0, 1]))

    def nest(self, job):
        if not (job.group.is_frozen or job.group.is_dead):
            self.start(f"inside {job.name}, job", self.dice.choice([50, 300]), inside=job)

    def log_in(self, job):
        self.start(f"joining {job.name}, login", job.requests[-1] // MIB, join=job.peer.process.pid)

    def resize(self, job):
        self.note(f"{job.name} is to be resized to {(mib := self.dice.choice([40, 300, 900]))} MiB")
        job.requests.append(mib * MIB)
        self.ask_if_allowed("resize", name=job.id, memory=mib * MIB)
        if self.driver and job.payload:
            job.requests[-1] = job.payload.demand.request

    def prioritise(self, job):
        self.note(f"{job.name} gets priority {(priority := self.dice.randrange(3))}")
        self.ask_if_allowed("prioritise", name=job.id, priority=priority)

    def lose_supervisor(self, job):
        self.note(f"{job.name}'s supervisor is killed")
        job.die()

    def get_stuck(self, job):
        self.note(f"{job.name} hangs in the kernel")
        job.group.is_stuck = job.group.was_stuck = not job.group.is_dead

    def signal(self, job):
        self.note(f"{job.name} gets a signal")
        job.ask("wake", id=job.id, terminated=False)

    def run_hook(self, job):
        self.note(f"{job.name}'s supervisor starts or ends a hook")
        child = self.dice.choice([None, self.new_process()])
        Caller(self, job.peer.process).ask("side_task", child=child, id=job.id)

    def submit_job(self):
        extras = [
            {},
            {},
            {"wait": 3},
            {"needs_guarantee": True},
            {"is_claimed": True, "job_id": f"{len(self.supervisors)}.0"},
        ]
        self.start("job", self.dice.choice([60, 400, 400, 700, 1000]), **self.dice.choice(extras))

    def take_the_advertised_room(self):
        if self.driver and (reply := self.ask("status")) and (mib := reply["status"]["pool"]["room"] // MIB):
            job = self.start("taking all the room, job", mib, cpus=0.01)
            is_by_kind = self.state.policy.is_learning
            assert job.is_admitted or is_by_kind or not self.driver, (
                "room was advertised that could not be had"
            )

    def burst_in_the_pilot(self):
        self.note(f"the pilot heads for {(mib := self.dice.choice([0, 30, 300, 600]))} MiB")
        self.backend.pilot_wants = mib * MIB

    def change_the_disk(self):
        self.disk.state = self.dice.choice(["fine", "full", "hung"])
        self.note(f"the disk is {self.disk.state}")

    def be_suspended(self):
        self.note("the batch system suspends the pilot for an hour")
        self.suspend(3600)

    def doom_the_manager(self):
        self.effects_to_live = self.dice.randrange(30)

    def kill_the_manager(self):
        self.lose_the_manager("while idle")

    def live(self):
        to_jobs = [self.grow] * 8 + [self.finish] * 3 + [self.nest, self.log_in, self.resize, self.prioritise]
        to_jobs += [self.lose_supervisor, self.get_stuck, self.signal, self.run_hook]
        others = [self.submit_job] * 6 + [self.burst_in_the_pilot] * 2 + [self.doom_the_manager] * 2
        others += [
            self.take_the_advertised_room,
            self.change_the_disk,
            self.be_suspended,
            self.kill_the_manager,
        ]
        for step in range(self.dice.randrange(8, 22)):
            if step >= 2 and (running := self.running()) and self.dice.random() < 0.55:
                self.dice.choice(to_jobs)(self.dice.choice(running))
            else:
                (self.submit_job if step < 2 else self.dice.choice(others))()
            self.advance(self.dice.choice([0.01, 0.01, 0.5, 1.5]))
        self.calm_down()
        promises.check_calm(self)
        self.note("the pilot stops")
        self.ask("stop")
        self.advance(25)
        promises.check_end(self)

    def calm_down(self):
        self.note("all mishaps end")
        self.disk.state = "fine"
        for group in self.backend.groups.values():
            group.come_unstuck()
        for _ in range(120):
            self.effects_to_live = None
            self.advance(STEP_SECONDS)
            if self.driver and self.effects_to_live is None and not promises.unsettled(self):
                return


def simulate(seed):
    simulation = Simulation(seed)
    try:
        simulation.live()
    except Exception as error:
        story = "\n".join(f"{moment - 1000:8.2f}  {text}" for moment, text in simulation.trace)
        raise AssertionError(f"seed {seed}: {error!r}\n{story}") from error
    finally:
        simulation.close()
    return simulation


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        simulate(seed)
    print(f"{count} pilots kept every promise")
