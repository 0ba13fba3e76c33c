"""Turns a trained model into a GGUF file, with llama.cpp's own programs."""
