"""Export one operator call as a program, and run it in the ExecuTorch runtime."""
