"""The CPU's back end, which multiplies int8 codes."""
