"""Each maker's way to declare a quantization in a config, and to lay it out in files."""
