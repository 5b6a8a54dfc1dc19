"""Running a model on a text a layer at a time, to quantize it better."""
