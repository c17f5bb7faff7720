"""What a stack means: whose code, which stage, what it waits for. Standard library only, since the hook asks too."""
