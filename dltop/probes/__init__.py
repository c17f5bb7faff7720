"""The view from outside the job. A reading that cannot be had is None."""
