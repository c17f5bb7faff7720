"""Pure rules from a snapshot to its findings, one for each cause. `verdict.diagnose` applies them."""
