"""Calls on their way in and outputs on their way out: intake, the drive loop and the output stream."""
