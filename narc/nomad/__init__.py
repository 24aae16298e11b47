"""The service's view of the cluster."""
