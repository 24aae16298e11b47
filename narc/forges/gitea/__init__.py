"""Gitea 1.25 and later, through its REST API and its runner protocol."""
