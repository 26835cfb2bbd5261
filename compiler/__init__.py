"""From a model to a library: frontends, graph, passes and code generation."""
