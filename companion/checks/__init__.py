"""`preflight` and `check`: the report, and one module for each family of faults."""
