"""From a model to a library: frontends, passes, fusion, codegen, program, link."""
