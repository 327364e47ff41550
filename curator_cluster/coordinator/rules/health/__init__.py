"""The rules that watch the work: progress, failed tasks, stalls and idleness."""
