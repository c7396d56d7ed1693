# Alerts on the series of `pilotcg fleet --prometheus`. Name this file under rule_files in prometheus.yml.
groups:
  - name: pilotcg-fleet
    rules:
      - alert: PilotcgEvictionsCostTooMuch
        expr: >-
          pilotcg_fleet_cpu_evicted_seconds / (pilotcg_fleet_cpu_ended_seconds + pilotcg_fleet_cpu_running_seconds) > 0.03
          and pilotcg_fleet_pilots >= 5
        for: 1h
        annotations:
          summary: Evictions cost over 3% of the CPU time. Lower the factors, or switch overbooking off.
      - alert: PilotcgKillsManyJobs
        expr: >-
          sum without (outcome) (pilotcg_fleet_payloads{outcome="memory_limit"})
          / (sum without (outcome) (pilotcg_fleet_payloads) >= 100) > 0.05
        for: 1h
        annotations:
          summary: Over 5% of the jobs die at their limit. See whose with `pilotcg fleet --by owner`.
      - alert: PilotcgSlowsJobs
        expr: pilotcg_fleet_slowdown_ratio > 1.25 and pilotcg_fleet_pilots >= 5
        for: 1h
        annotations:
          summary: Jobs take over a quarter longer because they wait for cores. Lower the core factor.
      - alert: PilotcgPilotsUnhealthy
        expr: pilotcg_fleet_pilots_unhealthy / pilotcg_fleet_pilots > 0.1
        for: 30m
        annotations:
          summary: Over a tenth of the pilots start no jobs. Read PilotcgProblems in their ads.
      - alert: PilotcgCostsWork
        expr: pilotcg_fleet_gain_ratio{bound="high"} < 0
        for: 6h
        annotations:
          summary: The overbooked pilots finish less than the others. Switch overbooking off.
