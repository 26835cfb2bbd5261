"""The TIR emitter that every schedule uses. A GPU's thread uses it with one lane."""
