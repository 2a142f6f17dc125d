"""One step of inference: schedule, run the model, sample."""
