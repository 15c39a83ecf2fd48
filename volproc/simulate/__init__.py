"""Simulated images with known answers."""
