# The site fixes every limit. Pilots may reshuffle CPU, and nothing else.
version: 1
pool:
  overbook: 1.0
  overbook_cpus: 1.0
  burst: 1.0
  reserve: auto
  on_shortage: evict
payload:
  strict: true
  headroom: 1.0
  memory_max: 16G
  swap_max: 0
  pids_max: 4096
  oom_group: true
  files: {cpu.max: cores}   # a payload gets no more CPU than the cores that it asked for
  linger: 5s
warning:
  at: 0.9
  grace: 10s
user_writable: [cpu.weight]
on_failure: refuse
site:
  users: ["@pilots"]
  # Run `pilotcg doctor` inside a job for the glob that fits your nodes.
  slots:
    - /sys/fs/cgroup/system.slice/htcondor/*
    - /sys/fs/cgroup/htcondor/*                # HTCondor 23.0 to 23.7
    # On Slurm, use this glob, and remove pids_max, whose controller Slurm does not enable.
    # - /sys/fs/cgroup/*/*slurmstepd.scope/*/step_*/user
