"""States, snapshots and the planner. Pure: no I/O, clock or randomness."""
