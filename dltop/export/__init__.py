"""Text, JSON, traces and metrics, all from the same snapshots as the screen."""
