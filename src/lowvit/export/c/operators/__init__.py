"""A step for each operator of the runtime, with its fields in the order of that operator's struct."""
