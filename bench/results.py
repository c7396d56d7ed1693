"""Prints each figure as it is measured, and keeps them in build/bench."""

import json
import statistics
import time

from support import ROOT

DIRECTORY = ROOT / "build/bench"


class Results:
    def __init__(self, name):
        self._path, self._figures = DIRECTORY / f"{name}.json", {}

    def add(self, name, value):
        self._figures[name] = value
        print(name, json.dumps(value), flush=True)
        self._path.write_text(json.dumps(self._figures, indent=1))


def spread(values):
    low, median, high = statistics.quantiles(values, n=4)
    return {"median": round(median, 5), "quartiles": [round(low, 5), round(high, 5)], "n": len(values)}


def seconds_for(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
