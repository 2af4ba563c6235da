"""The rows of a page: their order, the filters over them, and what is shown of each."""
