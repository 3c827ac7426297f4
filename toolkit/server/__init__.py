"""`megaroll serve`: one dispatcher that runs requests on the ranks, and a thin file for each dialect in `routes/`."""
