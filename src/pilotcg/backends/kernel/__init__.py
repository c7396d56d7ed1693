"""The backend for delegated and admin mode, where the kernel enforces through cgroup v2."""
