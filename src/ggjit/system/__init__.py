"""The operating system: cores, memory, forks, progress bars and the kernel cache on disk."""
