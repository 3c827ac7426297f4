"""The decoder layer and its blocks, a file for each."""
