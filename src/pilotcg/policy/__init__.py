"""The policy: its keys, how a site's and a pilot's combine, and its file."""
