"""`make demo`: narc at work on a throw-away cluster."""
