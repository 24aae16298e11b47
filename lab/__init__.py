"""A throw-away cluster and forges, shared by the tests, the demo and the benchmarks."""
