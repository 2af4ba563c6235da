"""The model client: settings, transports, limits and prices."""
