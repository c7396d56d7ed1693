"""The pool's cgroup, and the slot around it."""

from __future__ import annotations

from collections.abc import Callable

from pilotcg.backends import base
from pilotcg.backends.kernel import layout
from pilotcg.backends.kernel.gauge import Gauge, strain_of
from pilotcg.backends.kernel.group import PREFIX, Context, PayloadCgroup
from pilotcg.backends.kernel.pilot_brake import PilotBrake, is_managers
from pilotcg.backends.kernel.watches import BrakeWatch, WriteWatches
from pilotcg.decide import sampling
from pilotcg.decide.budget import Budget, Neighbour, Surroundings, whole_pages
from pilotcg.linux import proc, slot
from pilotcg.linux.cgroup import Cgroup
from pilotcg.linux.mounts import Mounts, is_within
from pilotcg.policy.keys import Policy
from pilotcg.serving.loop import Loop
from pilotcg.wire.documents import Plan


class KernelBackend(base.Backend):
    def __init__(self, loop: Loop, plan: Plan, wakeup: Callable[[base.Wakeup], None]) -> None:
        assert plan["pool"]
        self.pool_path, policy = plan["pool"], Policy.of(plan["settings"])
        self._plan, self._pool = plan, Cgroup(plan["pool"])
        self._slot = layout.slot_of(plan)
        is_admin = plan["mode"] == "admin"
        self._context = Context(
            loop=loop,
            wakeup=wakeup,
            mounts=Mounts(),
            policy=policy,
            pool=self._pool,
            controllers=self._pool.words("cgroup.subtree_control"),
            user=(plan["uid"], plan["gid"]) if is_admin else None,
            write_watches=WriteWatches(loop) if not is_admin or policy.user_may_write("memory.max") else None,
        )
        self._missing = slot.missing_features(self._pool)
        self._brake_watch: BrakeWatch | None = None
        self._pilot_process: proc.Process | None = None
        self._gauge = Gauge(self._pool)
        self._brake: int | None = None
        self._around: Surroundings | None = None
        pilots = plan["pilot_cgroup"]
        self._pilot_brake = PilotBrake(loop, self._slot, Cgroup(pilots)) if pilots else None

    def limitations(self) -> list[str]:
        watches = self._context.write_watches
        no_inotify = [watches.problem] if watches and watches.problem else []
        return [*self._missing, *self._context.refused_files.values(), *no_inotify]

    def measure_pool(self) -> Surroundings:
        total, available = proc.host_memory()
        ceiling, holder = self._slot.tightest_limit() or (total, self._slot)
        pools = slot.pools_in(self._slot)
        if len(pools) > 1:
            with slot.locked(self._slot.path, patience=0, insist=False) as is_ours:
                if is_ours:
                    slot.sweep(self._slot)
        # The parts are read on both sides of the whole, so that their growth or end is not put down to the rest.
        braked_before = self._braked_use()
        before = [pool.memory().used for pool in pools]
        in_slot = self._slot.memory().used
        under_ceiling = in_slot if holder.path == self._slot.path else holder.memory().used
        after = [pool.memory().used for pool in pools]
        in_pools = sum(map(max, before, after))
        own = self._gauge.read(self._brake)
        pinned = self._pilot_brake.pinned if self._pilot_brake else 0
        others = [pool for pool in pools if pool.path != self._pool.path]
        brake_touches = self._pool.counters("memory.events.local").get("high", 0)
        self._around = Surroundings(
            ceiling=min(ceiling, total),
            host_total=total,
            host_available=available,
            pool_used=own.used,
            pilots_use=max(0, in_slot - in_pools) + pinned,
            others_use=max(0, under_ceiling - in_pools) + pinned,
            braked_use=min(braked_before, self._braked_use()),
            neighbours=tuple(Neighbour(slot.claim_of(p), p.number("memory.max") or 0) for p in others),
            strain=strain_of(self._pool, own, brake_touches),
        )
        return self._around

    def _braked_use(self) -> int:
        return self._pilot_brake.used() if self._pilot_brake else 0

    def has_cpu_weights(self) -> bool:
        return "cpu" in self._context.controllers

    def pool_used(self) -> int:
        return self._gauge.read(self._brake).used

    def free_swap(self) -> int:
        return slot.free_swap(self._pool)

    def pool_ooms(self) -> int:
        return self._pool.counters("memory.events.local").get("oom", 0)

    def set_pool(self, budget: Budget, brake: int) -> None:
        """Lowering memory.max below what is in use would kill everything, so that waits for evictions."""
        if self._brake_watch is None:
            loop, wakeup = self._context.loop, self._context.wakeup
            self._brake_watch = BrakeWatch(loop, self._pool, lambda: wakeup(base.Wakeup("shortage")))
        self._brake = brake
        if self._pool.number("memory.high") != brake:
            self._pool.write("memory.high", brake)
        if (now := self._pool.number("memory.max")) != budget.backstop:
            needed = whole_pages((self._pool.number("memory.current") or 0) * 1.02)
            safe = max(budget.backstop, needed if now is None else min(now, needed))
            if safe != now:
                self._pool.write("memory.max", safe)
        if self._pool.read("memory.oom.group") != "0":
            self._pool.write("memory.oom.group", 0)

    def restrain_pilot(self, has_payloads: bool) -> bool:
        """The pilot has a brake only while payloads run. Otherwise no eviction could give it more memory."""
        if not (self._pilot_brake and self._around):
            return False
        pools = slot.pools_in(self._slot)
        tended = (pool for pool in pools if pool.path != self._pool.path and slot.is_tended(pool))
        if has_payloads or any(pool.is_populated() for pool in tended):
            return self._pilot_brake.set(
                self._around, pools, lambda: self._context.wakeup(base.Wakeup("measure pool"))
            )
        self._pilot_brake.lift()
        return False

    def launchers(self) -> set[int]:
        def is_launcher(words: list[str]) -> bool:
            return any("pilotcg" in word and following == "run" for word, following in zip(words, words[1:]))

        return {pid for pid in self._pids_outside_pools() if is_launcher(proc.command_line(pid))}

    def group(self, spec: base.Spec) -> PayloadCgroup:
        return PayloadCgroup(self._context, spec)

    def intervals(self, pace: sampling.Pace) -> tuple[float, float]:
        return sampling.with_cgroups(pace)

    def is_free_to_move(self, child: int, parent: int) -> bool:
        return self.whereabouts(child) == self.whereabouts(parent)

    def whereabouts(self, pid: int) -> base.Place:
        path = self._context.mounts.cgroup_of(pid) or ""
        if not is_within(path, self._pool.path):
            ours = set(self._slot.path.split("/"))  # a pilot may itself be another pilot's payload
            if any(part.startswith(slot.POOL_PREFIX) and part not in ours for part in path.split("/")):
                return "other pool"
            return "pilot" if is_within(path, self._slot.path) else "outside"
        innermost: base.Place = "other pool"
        for part in path[len(self._pool.path) + 1 :].split("/"):
            if not part.startswith(PREFIX):
                break  # below job/, the names are the payload's to choose
            innermost = base.InPayload(part[len(PREFIX) :])
        return innermost

    def pilot_is_present(self) -> bool:
        if not self._pool.exists():
            return False
        is_roots = self._plan["mode"] == "admin"  # then no --pilot-pid may keep it past the job's end
        if not is_roots and (self._plan["pilot"] or not self._plan["started_in_slot"]):
            return True
        known = self._pilot_process
        if known and known.is_alive() and self.whereabouts(known.pid) == "pilot":
            return True
        # A pilot of short-lived processes can slip between the listing and the look, so list until calm.
        for _ in range(10):
            pids = self._pids_outside_pools()
            for pid in pids:
                if proc.command_line(pid) and not is_managers(pid):
                    self._pilot_process = proc.Process.find(pid)
                    return True
            if pids == self._pids_outside_pools():
                return False
        return True

    def _pids_outside_pools(self) -> list[int]:
        own = self._plan["pilot_cgroup"] if self._plan["mode"] == "admin" else None
        return layout.pilots_pids(self._slot, self._pool, Cgroup(own) if own else None)

    def sweep(self, known_ids: set[str]) -> None:
        for cgroup in self._pool.children():
            if cgroup.name[len(PREFIX) :] not in known_ids:
                self._remove_stray(cgroup)

    def _remove_stray(self, cgroup: Cgroup) -> None:
        cgroup.kill()
        if not cgroup.remove():  # its processes take a moment to die
            self._context.loop.after(1, lambda: self._remove_stray(cgroup))

    def dismantle(self) -> None:
        if not self._slot.exists():
            return
        with slot.locked(self._slot.path, patience=3, insist=False):
            if self._pilot_brake:
                self._pilot_brake.lift()
            layout.dismantle(
                self._slot, self._pool, self._plan["controllers_before"], self._plan["ownership_records"]
            )
