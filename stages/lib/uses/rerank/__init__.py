"""The use that scores how well documents answer a query."""
