"""Simultaneous equations."""
