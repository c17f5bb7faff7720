"""The Textual app. It shows what `dltop.view` lays out, and computes nothing."""

import os

# Textual reads this when it is imported.
os.environ.setdefault("TEXTUAL_ANIMATIONS", "none")
