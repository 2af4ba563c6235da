"""Sends evalpipe's own requests through a provider's batch API."""
