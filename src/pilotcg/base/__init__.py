"""Text and units, which every other package uses."""
