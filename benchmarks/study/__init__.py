"""When does RL-ZVP help? See PROTOCOL.md, and run `python -m benchmarks.study`."""
