"""Times megaroll beside other engines. Run it as `scripts/benchmark`."""
