"""The fill as a JAX primitive: what it describes, and how it is lowered and partitioned."""
