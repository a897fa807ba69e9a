"""Reads and writes saved scorers, banks and tables, and stores rows that do not fit in memory."""
