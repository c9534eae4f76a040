"""Values: trees, state, meters and keys. Nothing here knows a model or an optimizer."""
