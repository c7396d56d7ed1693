"""The manager and its watchdog: one of each for every pilot."""
