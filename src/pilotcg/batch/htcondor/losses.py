"""What evictions have cost a job, over all of its runs.

A starter drops the chirped attributes of a run that it sends back, unless the job asked for remote updates.
But from HTCondor 24 on the reason reaches the job's ad, so the totals also travel at the end of that
text, and the next run puts them in attributes.
"""

from __future__ import annotations

from pilotcg.batch.htcondor.ads import Ad

_REASONS = ("VacateReason", "LastVacateReason")
_OPENING, _MIDDLE, _CLOSING = " (Evictions so far: ", "; CPU seconds lost: ", ".)"


class Losses:
    def __init__(self, job: Ad) -> None:
        known = [
            tuple(
                int(job.positive_number(f"ChirpPilotcg{name}") or 0)
                for name in ("Evictions", "CpuSecondsLost")
            )
        ]
        for reason in filter(None, map(job.string, _REASONS)):
            count, _, rest = reason.rpartition(_OPENING)[2].partition(_MIDDLE)
            seconds = rest.partition(_CLOSING)[0]
            if count.isdecimal() and seconds.isdecimal() and len(count + seconds) < 18:
                known.append((int(count), int(seconds)))
        self.evictions, self.cpu_seconds = max(known)

    def add(self, cpu_seconds: float) -> None:
        self.evictions, self.cpu_seconds = self.evictions + 1, self.cpu_seconds + round(cpu_seconds)

    def attributes(self) -> dict[str, object]:
        return {"ChirpPilotcgEvictions": self.evictions, "ChirpPilotcgCpuSecondsLost": self.cpu_seconds}

    def sentence(self) -> str:
        return f"{_OPENING}{self.evictions}{_MIDDLE}{self.cpu_seconds}{_CLOSING}" if self.evictions else ""
