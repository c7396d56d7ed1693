"""A payload manager for grid pilots. Pilots written in Python use `pilotcg.pilot`, payloads `pilotcg.payload`."""

__version__ = "0.4.0"
