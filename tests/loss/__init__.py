"""The losses against float64."""
