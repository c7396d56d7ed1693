# Written by `pilotcg advise`.
# 40 jobs, of the 40 that were read, are replayed in pilots of 16.0 GiB and 8 cores that live 24.0 h.
# Recommended: overbook: auto, overbook_cpus: auto and a prior, for 2.46 times today's work, with 0.0% lost and jobs 5% slower.
version: 1
pool:
  overbook: auto
  overbook_cpus: auto
  prior:
    memory: 0.32
    cpus: 0.8
    duration: 15460
