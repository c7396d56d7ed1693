"""The root service behind admin mode."""
