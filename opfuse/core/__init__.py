"""The compiler: graph facts, patterns, rewriting and model files. It knows no particular operator."""
