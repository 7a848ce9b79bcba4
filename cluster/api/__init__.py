"""The HTTP APIs. They know of a fleet, and nothing of Ray."""
