"""From texts to vectors, and from a query and documents to scores."""
