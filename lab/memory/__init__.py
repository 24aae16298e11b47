"""Nomad, the forges and the runners in memory, on a virtual clock, around the real service.

They answer HTTP calls without sockets, so the service's own adapters are part of what is simulated.
"""
