"""Plug-ins for RL frameworks. Only these import the frameworks, and Ray."""
