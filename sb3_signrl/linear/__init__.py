"""Plants and loops near an equilibrium, for analysis and training alike."""
