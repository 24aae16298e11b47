"""The error that users see."""


class NarcError(Exception):
    """A failure whose message names the cause and, where there is one, the remedy. It never holds a secret."""
