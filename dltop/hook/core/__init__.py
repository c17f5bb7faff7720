"""What every kind of loader shares: containment, the run file, the loop's side and the hook's thread."""
