"""The keeper: a small process beside the job, on the standard library alone.

It sees what the job cannot see of itself: how it ended, and what goes on while a call holds the GIL. It also makes the
copy, since a file that is open on a hung mount would hold up the exit of the job and of each worker that it forks.
"""
