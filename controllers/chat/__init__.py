"""One understanding of a chat for every entrance: its messages, its turns, and the parts of a reply."""
