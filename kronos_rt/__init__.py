"""A fast inference runtime for Kronos."""
