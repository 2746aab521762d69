"""Images, crops, and stored teacher labels."""
