"""Monitors write events, which are (name, value, step), to files or to a tracking service."""
