"""Targets that hold a conversation: with a scripted or a simulated user, in an environment."""
