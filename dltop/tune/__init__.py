"""Answers "how many workers?": by replaying a recorded run, or by load-testing a dataset."""
