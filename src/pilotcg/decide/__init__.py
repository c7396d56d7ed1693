"""Decisions, as pure functions over frozen snapshots. Every mode runs this same code."""
