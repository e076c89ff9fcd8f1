"""Lookups, bags and row updates against float64."""
