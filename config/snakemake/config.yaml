# A Snakemake profile for a workflow inside one batch allocation: snakemake --profile THIS_DIRECTORY
executor: cluster-sync
# Snakemake's own process in each job takes some 60 MiB, so 100 are added to what the rule asks for.
cluster-sync-submit-cmd: >-
  pilotcg run --name {rule}.{jobid} --memory $(({resources.mem_mb} + 100)) --cpus {threads}
  --wait 48h --retry-evicted 10 --exit-code --
# The most jobs that run or wait for room. Each waiting one takes 5 MiB.
jobs: 32
default-resources:
  mem_mb: 1000
