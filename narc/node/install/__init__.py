"""Setting up a runner node: its settings, the files that follow from them, and putting those in place."""
