"""Statistics on plain arrays. docs/statistics.md states each method."""
