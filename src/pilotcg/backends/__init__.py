"""Two ways to measure and act: through cgroups, or by sampling processes."""
