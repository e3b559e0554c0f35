"""How a trained model reads new data: from files or from a table in memory."""
