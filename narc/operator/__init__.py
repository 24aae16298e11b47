"""What the operator's commands do, with the operator's own Nomad rights."""
