"""Scaled tensors as the ends of transfers. docs/scaled.md has the arithmetic."""
