"""What HTCondor says to a job wrapper, and how to answer it. Standard library only."""
