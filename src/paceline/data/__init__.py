"""From files to batches of uint8 pixels. Nothing here imports torch."""
