"""Specs, targets, taps, actions, statistics and the session. Nothing here knows a training loop."""
