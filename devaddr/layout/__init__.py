"""Formats, layouts and plans: where elements lie, with no device in sight."""
