"""Benchmarks of the installed service on a real Nomad. Each module's `run()` gives figures under dotted names."""
