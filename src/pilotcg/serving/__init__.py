"""The event loop and socket server that the manager and the site service share."""
