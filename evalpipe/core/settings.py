"""The base of every block of settings."""

from pydantic import BaseModel, ConfigDict


class Strict(BaseModel):
    """A block of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)
