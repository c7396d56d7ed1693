# The site fixes every limit. Pilots may reshuffle CPU, and nothing else.
version: 1
pool:
  overbook: 1.0
  overbook_cpus_max: 1.0
payload:
  headroom: 1.0
  memory_max: 16G
  swap_max: 0
  pids_max: 4096
  oom_group: true
user_writable: [cpu.weight]
on_failure: refuse
site:
  users: ["@pilots"]
  # Run `pilotcg doctor` inside a job for the glob that fits your nodes.
  slots:
    - /sys/fs/cgroup/system.slice/htcondor/*
    - /sys/fs/cgroup/htcondor/*                # HTCondor 23.0 to 23.7
