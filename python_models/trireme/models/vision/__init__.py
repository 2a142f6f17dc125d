"""Images inside the model: the description of a family's vision, and transformers' processor and tower."""
