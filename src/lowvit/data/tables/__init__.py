"""Tables that list images, in CSV, JSON Lines or Parquet."""
