"""Every tuned constant of `auto`. `scripts/bench traces` shows what a change does.

Times are shares of the pilot's life, so that a pilot of minutes behaves as one of a day does.
"""

USUAL_LIFETIME = 24 * 3600.0  # stands in for one that is not known
SETTLING = 1 / 48  # a younger payload may not have begun its real work
CORES_SETTLING = 1 / 288  # likewise, for the cores that it keeps busy
FORESIGHT = 1 / 24  # for how long a payload's growth is taken to go on, or for as long as it has run
UNKNOWN_DURATION = 1 / 10  # how far to look ahead for a payload of an unknown kind
PLACE_KEPT = 1 / 288  # for how long a wide payload's place waits for the next one: about a negotiation cycle,
SHORTEST_CYCLE = 30.0  # but under a negotiator at least these seconds

# Until its kind is proven in this pilot, a payload counts for at least this share of its request:
UNSEEN_SHARE = 0.8  # while only the prior speaks for it,
PRIORS_SHARE = 0.55  # once a running one has done as the prior says,
UNPROVEN_SHARE = 0.6  # and without a prior, once a running one has settled;
UNPROVEN_FADING = 3.0  # those two less this much of the oldest one's age.
# Extra payloads of such kinds may together ask for this share of the allocation, beyond what the prior expects of them.
UNKNOWN_EXTRA = 0.5

# The share of its unused request that a payload may yet take:
LONE_JUMP = 0.15  # by itself, so that such risks add in quadrature,
SHARED_JUMP = 0.15  # and with all of its kind, over the root of how many of those have finished.
GONE_BY = 0.8  # a payload is left out of a time ahead only if it ends by this share of it
DEVIATIONS = 0.85  # kept free above the expected use,
DEVIATIONS_AT_LOSS_MAX = 3.0  # and as the loss nears pool.loss_max
SURPRISE = 1.5  # a payload that used this many times what its kind did, beyond the usual spread, begins a new history

LEAST_IDLE = 0.25  # an extra payload starts if this share of the cores that it wants is idle
LATENESS = 1.4  # on the time that nearly all of its kind take
STARVED_SPEED = 0.25  # an extra payload that is slower than this is sent back,
STARVED_FOR = 1 / 24  # once it has lost this much time, and more than it has worked

# The drain is the time from a glidein's retirement to its end.
DRAIN = 0.55  # of it: an extra payload reaches further only beside one that does too
UNKNOWN_OF_DRAIN = 0.9  # of it: how long a payload of an unknown kind is taken to last
DRAINING_SPEED = 0.8  # an extra payload is taken to run at least this fast, since cores come free
BEFORE_RETIREMENT = 1 / 36  # from then on extra payloads start without idle cores,
DRAIN_FILLED = 0.9  # while they need no more than this share of the core time until the last payload ends,
MOST_WANTED = 2.5  # and all payloads want at most this many times the cores
