"""What needs no torch and every layer shares: errors, options, prefix hashing."""
