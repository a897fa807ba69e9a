"""Files: saved scorers and banks, atomic writes and tables."""
