"""Models from the hub, and from transformers, open_clip and peft."""
