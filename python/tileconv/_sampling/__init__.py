"""The samplers. C++ maps positions to items; ranks, epochs and checkpoints are handled here."""
