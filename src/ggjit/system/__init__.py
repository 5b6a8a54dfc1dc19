"""The operating system: memory, forks, cores and the kernel cache on disk."""
