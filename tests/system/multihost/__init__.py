"""A cluster whose hosts are network namespaces, and a writer that checks it."""
