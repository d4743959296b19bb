"""Plots, explorers and pages."""
