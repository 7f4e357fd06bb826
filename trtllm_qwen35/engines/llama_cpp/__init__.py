"""llama.cpp, which serves a GGUF file that we write."""
