"""Stopping rules: limits, statistical tests, and the schedule on which they are checked."""
