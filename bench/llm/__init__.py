"""Times text generation beside llama.cpp and `transformers`: `./dev bench-llm`."""
