"""The parts of the trainer's benchmark."""
