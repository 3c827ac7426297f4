"""A pipeline stage as the engine sees it: a rank's layers and their cache, behind one interface."""
