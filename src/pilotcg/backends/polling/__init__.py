"""The backend for hosts without a usable cgroup v2. It samples processes, and touches no cgroup."""
