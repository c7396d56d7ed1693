"""Whole lives of pilots, under mishaps that a seed chooses. A failure prints its seed and what happened."""

import pytest
from support.simulation import simulate

from pilotcg.decide import victims

LIVES_IN_A_TEST = 250
WORTH_MEETING = [
    "paused, and moving to swap",
    "resumed after",
    "evicted: ",
    "memory_limit: ",
    "stalled: The payload",
    "warned: about to be evicted",
    "resized from",
    "a new manager adopted",
    "would have ended it",
    "that supervised it was killed",
    "that it ran inside ended",
]


@pytest.mark.parametrize("first_seed", range(0, 2000, LIVES_IN_A_TEST))
def test_every_pilot_keeps_every_promise(first_seed):
    lives = map(simulate, range(first_seed, first_seed + LIVES_IN_A_TEST))
    story = "\n".join(text for life in lives for _, text in life.trace)
    assert [words for words in WORTH_MEETING if words not in story] == []


@pytest.mark.parametrize(
    ("seed", "words"),
    [(7444, "evicted: "), (35840, "evicted: "), (51959, "was killed for"), (65330, "memory_limit: ")],
)
def test_rare_lives(seed, words):
    assert any(words in text for _, text in simulate(seed).trace)


def test_a_broken_promise_is_told_with_its_seed_and_its_story(monkeypatch):
    order = victims.in_eviction_order
    monkeypatch.setattr(victims, "in_eviction_order", lambda candidates: order(candidates)[::-1])
    with pytest.raises(AssertionError, match=r"(?s)^seed \d+: .* was chosen before .* asks for \d+ MiB"):
        for seed in range(2000):
            simulate(seed)
