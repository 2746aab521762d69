"""The container of lowvit's files, and other people's checkpoints."""
