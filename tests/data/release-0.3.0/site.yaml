# Pilots may overbook, and borrow idle memory where their slot has no hard limit.
# A pilot may choose lower factors.
version: 1
pool:
  overbook: 2.0
  overbook_cpus_max: 2.0
  burst: 1.25
payload:
  headroom: 1.25
user_writable: [cpu, io.weight]
site:
  users: ["@pilots"]
  slots:
    - /sys/fs/cgroup/system.slice/htcondor/*
    - /sys/fs/cgroup/htcondor/*                # HTCondor 23.0 to 23.7
    - /sys/fs/cgroup/*/*slurmstepd.scope/*/step_*/user
