"""Process groups, collectives, transports and streams."""
