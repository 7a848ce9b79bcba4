"""DeepSeek-V4: its config, checkpoints, caches and layers."""
