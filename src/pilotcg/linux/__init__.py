"""The only code that touches cgroupfs, /proc and namespaces. Standard library only."""
