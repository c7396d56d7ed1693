# A pilot's policy. Every key is optional; docs/reference.md lists them all.
version: 1
pool:
  overbook: 1.25          # `pilotcg advise` works out a policy from your job history
stall:
  after: 15m
  action: kill            # the job runs again, elsewhere
on_failure: refuse
