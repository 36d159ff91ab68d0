"""Who plays and who wins. The search asks for vectors to be played, and is told their scores."""
