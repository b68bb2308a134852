"""Renderers of reports: terminal text, HTML, Markdown and JUnit XML."""
