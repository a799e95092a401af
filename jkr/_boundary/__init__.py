"""All that knows of users' containers: it checks, reads tables, pads, flags and unpads."""
