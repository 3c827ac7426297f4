"""Process groups, collectives with a fixed order of addition, and resharding."""
