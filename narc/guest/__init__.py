"""What runs inside a runner. Standard library only."""
