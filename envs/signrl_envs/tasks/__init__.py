"""The plants that come with the package, and their pictures."""
