"""Model folders, run folders and training checkpoints. We write only safetensors and JSON."""
