"""Writing a model for other tools: transformers, peft, llama.cpp, Ollama and LeRobot."""
