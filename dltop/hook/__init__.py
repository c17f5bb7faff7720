"""Runs inside the job. Standard library only, and nothing here may raise into training."""
