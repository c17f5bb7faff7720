"""Statistics over what the hook has recorded. The viewer takes them of the present, and the keeper of each period."""
