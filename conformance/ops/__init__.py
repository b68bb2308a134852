"""Rules that any operator must keep, whatever it computes."""
