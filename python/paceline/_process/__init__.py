"""The worker as a process: its environment, its signals and its exit."""
