"""Every tuned constant of `auto`. `scripts/bench fleets` shows what a change does.

Times are shares of the pilot's life, so that a pilot of minutes behaves as one of a day does.
"""

USUAL_LIFETIME = 24 * 3600.0  # stands in for one that is not known
SETTLING = 1 / 48  # a younger payload may not have begun its real work
CORES_SETTLING = 1 / 288  # likewise, for the cores that it keeps busy
FORESIGHT = 1 / 4  # for how long a payload's growth is taken to go on
PLACE_KEPT = 1 / 288  # for how long a wide payload's place waits for the next one: about a negotiation cycle
SHORTEST_CYCLE = 30.0  # seconds, however short the pilot's life

# Until a payload of its kind has finished in this pilot, a payload counts for at least this share of its request:
UNSEEN_SHARE = 0.8  # while only the prior speaks for it,
UNPROVEN_SHARE = 0.45  # and once a running one has settled as expected.
UNPROVEN_EXTRA = 0.45  # of the allocation: the most that extra payloads of such kinds may ask for together
# The share of its unused request that a payload may yet take:
LONE_JUMP = 0.15  # by itself, so that such risks add in quadrature,
SHARED_JUMP = 0.15  # and with all of its kind, over the root of how many of those have finished.
GONE_BY = 0.85
DOUBT = 0.5
DEVIATIONS = 1.0  # kept free above the expected use
DEVIATIONS_AT_LOSS_MAX = 4.0  # as the loss nears pool.loss_max

LEAST_IDLE = 0.1  # an extra payload starts if this share of the cores that it wants is idle
LATENESS = 1.5  # on the time that nearly all of its kind take
STARVED_SPEED = 0.25  # an extra payload that is slower than this is sent back,
STARVED_FOR = 1 / 24  # once it has lost this much time, and more than it has worked
