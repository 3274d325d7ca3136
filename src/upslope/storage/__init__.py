"""The run folder and the files in it. See docs/files.md."""
