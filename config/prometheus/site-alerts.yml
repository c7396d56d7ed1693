# Alerts on the series of `pilotcg site status --prometheus`. Name this file under rule_files in prometheus.yml.
groups:
  - name: pilotcg-site
    rules:
      - alert: PilotcgSiteServiceDown
        expr: pilotcg_site_up == 0
        for: 10m
        annotations:
          summary: New pilots get a weaker mode, and nothing clears up after those that end.
      - alert: PilotcgSiteHasProblems
        expr: pilotcg_site_problems > 0 and pilotcg_site_up == 1
        for: 30m
        annotations:
          summary: A reload has failed, or every pilot is refused. Run `pilotcg site status` on the node.
