"""The service: one loop per scale set, leadership, HTTP and metrics."""
