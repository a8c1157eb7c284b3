"""What scripts use: Job and DataParallel, which drive the engine and guard against misuse."""
