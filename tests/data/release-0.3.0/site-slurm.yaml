# For a Slurm node with CgroupPlugin=cgroup/v2, TaskPlugin=task/cgroup, ConstrainRAMSpace=yes and ConstrainCores=yes.
# Pilots may overbook, but each payload is held to its request.
version: 1
pool:
  overbook_max: 2.0       # the most that a pilot may choose, also with auto
  overbook_cpus_max: 2.0
payload:
  headroom: 1.0
  swap_max: 0
user_writable: [cpu.weight]
site:
  users: ["@pilots"]
  slots:
    - /sys/fs/cgroup/*/*slurmstepd.scope/*/step_*/user
