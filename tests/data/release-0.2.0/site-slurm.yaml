# For a Slurm node with CgroupPlugin=cgroup/v2, TaskPlugin=task/cgroup and ConstrainRAMSpace=yes.
version: 1
pool:
  overbook_max: 2.0       # the most that a pilot may choose, also with auto
  overbook_cpus_max: 2.0
user_writable: [cpu.weight]
site:
  users: ["@pilots"]
  slots:
    - /sys/fs/cgroup/*/*slurmstepd.scope/*/step_*/user
