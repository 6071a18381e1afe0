"""One retriever for each model type, and the search engines. The contracts are in `base`."""
