"""Fuses torch code that treats each row of a batch alone into one kernel."""
