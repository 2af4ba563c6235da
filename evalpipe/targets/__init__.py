"""The targets that need no code of the user's."""
