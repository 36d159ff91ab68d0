"""Any trained SB3 model together with its loop: as a function of the env's observation, or as one network."""
