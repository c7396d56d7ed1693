"""`pilotcg run`: one small process beside each payload. Standard library only."""
