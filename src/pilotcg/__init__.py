"""A payload manager for grid pilots. Payloads written in Python use `pilotcg.payload`."""

__version__ = "0.1.0"
