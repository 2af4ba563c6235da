"""Results as HTML, Markdown and JUnit."""
