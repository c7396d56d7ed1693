"""A made-up kernel, behind the interface of the manager's backends."""

from pilotcg.backends import base
from pilotcg.decide.budget import Surroundings
from pilotcg.decide.thrashing import Strain
from pilotcg.decide.verdict import Evidence
from pilotcg.errors import PilotcgError
from support import MIB

NONE = 2**62


class PayloadGroup(base.PayloadGroup):
    """One process, which uses `own` bytes and is on its way to `wanted`, and the enclosures nested in it."""

    def __init__(self, kernel, spec):
        self._kernel, self.spec, self.parent, self.nested = kernel, spec, spec.parent, []
        self.own = self.swapped = self.wanted = self.cpu_seconds = self.waited = self.own_ooms = (
            self.oom_kills
        ) = 0
        self.limits, self.is_dead, self.is_stuck, self.is_released = None, False, False, False
        self.killed_by, self.most_used, self.was_stuck, self.is_chosen = None, 0, False, False
        self.files, self.tampered, self.extras = {}, [], {}
        self.strained, self.signals = None, set()
        if self.parent:
            self.parent.nested.append(self)

    @property
    def used(self):
        return self.own + sum(each.used for each in self.nested) if self.nested else self.own

    def family(self):
        return [self, *(member for each in self.nested for member in each.family())]

    def lineage(self):
        return [self, *self.parent.lineage()] if self.parent else [self]

    @property
    def is_frozen(self):
        return any(each.limits and each.limits.is_frozen and not each.is_released for each in self.lineage())

    @property
    def brake(self):
        if self.is_released or not (self.limits and self._kernel.has_brakes):
            return NONE
        return min(
            self.limits.brake or NONE, self.limits.own if self.limits.own != self.limits.backstop else NONE
        )

    def apply(self, limits):
        self.limits, self.is_released = limits, False
        for each in self.family() if limits.is_swapped_out else ():
            moved = max(0, min(each.own, self._kernel.free_swap(), self._kernel.swap_per_try))
            each.own, each.swapped = each.own - moved, each.swapped + moved

    def confine(self, limits):
        if self.is_dead:
            raise PilotcgError("its process ended before it could be confined")
        self.apply(limits)

    def measure(self, exact=False):
        swapped = sum(each.swapped for each in self.family()) if self.nested else self.swapped
        doubt = exact and self._kernel.is_in_doubt
        return base.Usage(
            self.used, 0, swapped, cpu_seconds=self.cpu_seconds, is_in_doubt=doubt, **self.extras
        )

    def is_past(self, limits, now):
        return bool(limits.own) and self.used + self.swapped > limits.own and now >= limits.reprieve[0]

    def strain(self):
        return self.strained

    def files_in_use(self):
        return {"database": 300 * MIB}

    def squeeze(self, limit):
        return self.used <= limit

    def end(self, by=None):
        if not self.is_dead:
            self.killed_by = self.killed_by or by
            if not self.is_stuck:
                self.own = self.wanted = self.extras.get("tmpfs", 0)
                self.swapped, self.is_dead = 0, True

    def come_unstuck(self):
        self.is_stuck = False
        if self.killed_by:
            self.end()

    def kill(self, nested=True, spare_janitors=False):
        for each in self.family() if nested else [self]:
            each.end("manager")

    def kill_one(self, pid):
        next(each for each in self.family() if each.spec.main.pid == pid).end("manager")

    def lose_to_the_oom_killer(self):
        for each in self.family():
            if not each.is_dead:
                each.is_stuck = False
                each.end("kernel")
                for above in each.lineage():
                    above.oom_kills += 1

    def evidence(self):
        if not self._kernel.has_brakes:
            return Evidence()
        return Evidence(self.oom_kills, self.own_ooms, sum(each.own_ooms for each in self.family()[1:]))

    def is_empty(self, nested=True):
        return all(each.is_dead for each in (self.family() if nested else [self]))

    def remove(self):
        if self.is_empty():
            self._kernel.present.pop(self.spec.id, None)
            self._kernel.left_behind += self.own
        return self.is_empty()

    def pids(self):
        return [each.spec.main.pid for each in self.family() if not each.is_dead]

    thread_ids = pids

    def holds(self, pid):
        return pid in self.pids()

    def write(self, file, value):
        if value == "refused":
            raise PilotcgError("the kernel refused it")
        self.files[file] = value

    def users_changes(self):
        changes, self.files = self.files, {}
        return changes

    def repair(self):
        tampered, self.tampered = self.tampered, []
        return tampered


class Kernel(base.Backend):
    """Without `has_brakes` it is as polling mode finds it."""

    def __init__(self, ceiling, has_brakes, wakeup, interval):
        self.ceiling, self.has_brakes, self._wake, self.interval = ceiling, has_brakes, wakeup, interval
        self.pilots_use = self.pilot_wants = self.swap = self.left_behind = self.ooms = 0
        self.brake = self.backstop = self.swap_per_try = NONE
        self.has_weights = False
        self.host_available, self.strain, self.counts_waits = 2**44, Strain(), True
        self.holds_the_pilot = self.is_in_doubt = self.has_lost_the_pilot = False
        self.groups, self.present, self.gone, self._by_pid = {}, {}, set(), {}
        self.stopped = set()

    def group(self, spec):
        if spec.id not in self.groups:
            self.groups[spec.id] = self.present[spec.id] = self._by_pid[spec.main.pid] = PayloadGroup(
                self, spec
            )
            self.groups[spec.id].is_dead = spec.main in self.gone
        return self.groups[spec.id]

    def measure_pool(self):
        pilots = self.pilots_use
        return Surroundings(
            self.ceiling, 2**33, self.host_available, self.pool_used(), pilots, pilots, (), self.strain
        )

    def pool_used(self):
        return self.left_behind + sum([each.own for each in self.present.values()])

    def set_pool(self, budget, brake):
        self.brake = brake
        self.backstop = max(budget.backstop, min(self.backstop, int(self.pool_used() * 1.02)))

    def restrain_pilot(self, has_payloads):
        self.holds_the_pilot = has_payloads
        return False

    def pool_is_at_brake(self):
        return not self.has_brakes and self.pool_used() >= self.brake

    def pool_ooms(self):
        return self.ooms

    def thread_times(self, tids):
        threads = (self._by_pid[tid] for tid in tids if self.counts_waits)
        return {each.spec.main.pid: (each.cpu_seconds, each.waited) for each in threads}

    def has_cpu_weights(self):
        return self.has_weights

    def free_swap(self):
        return self.swap - sum(each.swapped for each in self.present.values()) if self.has_brakes else 0

    def is_alive(self, process):
        group = self._by_pid.get(process.pid)
        return process not in self.gone and not (group and group.is_dead)

    def is_stopped(self, process):
        return process in self.stopped

    def is_out_of_reach(self, pid):
        return False

    def pilot_is_present(self):
        return not self.has_lost_the_pilot

    def largest(self, pids):
        found = sorted(((self._by_pid[pid].own, pid) for pid in pids), reverse=True)[:3]
        return [{"pid": pid, "name": "job", "used": used} for used, pid in found if used]

    def pending_signals(self, pids):
        return {(pid, number) for pid in pids for number in self._by_pid[pid].signals}

    def blocked_threads(self, tids):
        return {tid: ("io_schedule", 0) for tid in tids if self._by_pid[tid].is_stuck}

    def sweep(self, known_ids):
        for id, group in list(self.present.items()):
            if id not in known_ids and group.limits and not group.parent:
                group.kill()

    def limitations(self):
        return []

    def whereabouts(self, pid):
        return "pilot"

    def intervals(self, pace):
        return self.interval, self.interval

    def lift_brakes(self):
        """As the watchdog does."""
        self.brake = NONE if self.has_brakes else self.brake
        for group in self.present.values():
            group.is_released = self.has_brakes

    def set_use(self, group, size):
        """All at once, past any brake."""
        if group.is_dead or group.is_frozen or group.is_stuck:
            return
        group.own, group.wanted, group.swapped = size, size, 0
        if self.has_brakes:
            self._enforce(group)

    def _enforce(self, group):
        for each in group.lineage():
            if each.limits and each.used > (each.limits.backstop or NONE):
                each.own_ooms += 1
                each.lose_to_the_oom_killer()
            elif each.used >= each.brake:
                self._wake(base.Wakeup("brake", each.spec.id))
        if self.pool_used() >= self.brake:
            self._wake(base.Wakeup("shortage"))

    def run(self):
        """Each process, and the pilot, goes towards the use that it wants, as far as the brakes let it."""
        for group in list(self.present.values()):
            if group.wanted != group.own and not (group.is_frozen or group.is_stuck):
                self._move(group)
        if self.pilot_wants != self.pilots_use:
            self._move_the_pilot()

    def _move(self, group):
        more, lineage = group.wanted - group.own, group.lineage()
        if group.is_dead or not group.limits:
            return
        if more > 0 and self.has_brakes:
            gaps = [min(self.brake, self.backstop) - self.pool_used()]
            gaps += [min(each.brake, each.limits.backstop or NONE) - each.used for each in lineage]
            more = max(0, min(more, min(gaps) + MIB // 4))  # it is stopped just past the first of them
        group.own += more
        group.swapped = max(0, min(group.swapped, group.wanted - group.own))
        for each in lineage:
            each.most_used = max(each.most_used, each.measure().size)
        if not self.has_brakes:
            return
        while more > 0 and self.pool_used() > self.backstop:
            self.ooms += 1
            top = (each for each in self.present.values() if not each.parent)
            max(top, key=lambda each: each.used).lose_to_the_oom_killer()
        self._enforce(group)

    def _move_the_pilot(self):
        if self.holds_the_pilot and self.has_brakes:
            room = self.ceiling - self.backstop - 8 * MIB
        else:  # nothing can save a pilot from memory that no kill would free
            room = self.ceiling - sum(e.own for e in self.present.values() if e.killed_by) - self.left_behind
        self.pilots_use = min(self.pilot_wants, max(self.pilots_use, room))
        if self.pilots_use < self.pilot_wants:
            self._wake(base.Wakeup("measure pool"))
