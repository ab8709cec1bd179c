"""Statistics and digests of a model, for every framework. Only summaries leave a rank."""
