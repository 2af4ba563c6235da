"""Results for people and for CI: the HTML page, Markdown, JUnit, exports and progress."""
