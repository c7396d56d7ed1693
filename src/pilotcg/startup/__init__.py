"""Starts a manager: chooses the mode, makes the plan and the pool, and launches the watchdog."""
