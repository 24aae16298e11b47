"""GitHub, through the runner scale set API."""
