"""From volumes to estimates. Nothing here reads a file or imports torch."""
