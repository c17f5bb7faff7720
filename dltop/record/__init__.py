"""The run file that the job writes and viewers read. See docs/file-format.md."""
