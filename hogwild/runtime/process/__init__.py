"""Starting, calling, watching and ending child processes."""
