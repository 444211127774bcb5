"""Asks the planner for a call's plan, in the caller's terms: specs, names and a given plan."""
