"""Decide which operator each node becomes, and which nodes stay Python."""
