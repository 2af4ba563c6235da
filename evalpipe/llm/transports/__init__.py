"""The ways to send an OpenAI-format request: a plain POST where that will do, or litellm."""
