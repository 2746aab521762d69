"""The one optimizer step, which training and thorough calibration share."""
